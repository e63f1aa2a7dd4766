"""Take over what a job wrote on this node under an earlier release, when its run is resumed.

That release gave each node one folder, named after its place in the list. The job's files lay
among ours there, and its code was in `code`.
"""

import os
import re
from pathlib import Path

from launcher.node.files.stash import Ending, Stash
from launcher.node.files.workspace import Workspace
from launcher.runs.earlier import HIDDEN

_OURS = re.compile(r"(run|report|source)\.json|config\.yaml|events\.jsonl|code|attempt_\d+")


def take_over(workspace: Workspace, pattern: str) -> Path | None:
    """Returns that release's copy of the code, which may have files of the job's too."""
    if not workspace.is_apart:
        return workspace.run.path / "code" if workspace.run.is_of_an_earlier_release else None
    folders = sorted(workspace.top.parent.glob(pattern)) if pattern else []
    for folder in folders:
        for entry in folder.iterdir():
            target = workspace.files / entry.name
            is_ours = entry.name in HIDDEN or _OURS.fullmatch(entry.name)
            if not is_ours and not os.path.lexists(target):
                entry.rename(target)
    stash = Stash(workspace.stash)
    if folders and not stash.ledgers() and folders[0].suffix[1:].isdigit():
        # So that each node gets its own again, of files that all have under one name.
        ending = Ending(has_ended=True, rank=int(folders[0].suffix[1:]))
        stash.store_ending("earlier", ending)
    return next((each / "code" for each in folders if (each / "code").is_dir()), None)


def set_replaced_code_aside(workspace: Workspace) -> None:
    """With no list of what was sent, a file that the new code replaces may have been the job's."""
    for folder in workspace.top.glob("code-replaced-*"):
        target = workspace.aside / folder.name / "elsewhere"
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            folder.rename(target)
