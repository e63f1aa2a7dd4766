"""What the run directory has of a job's files, and what it knows of those that it lacks."""

import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from launcher.errors import LaunchError
from launcher.files import merge, names
from launcher.model import records
from launcher.model.files import Round, Version
from launcher.runs.directory import RunDir
from launcher.runs.files import read_json, write_record

_FILE = "files.json"


@dataclass
class Placed:
    id: str
    stamp: str
    """It tells whether the user has changed the file since."""
    path: str = ""
    """Where it is, if its own place was taken."""
    is_the_users: bool = False
    """It was here first, and went to the nodes from here."""


@dataclass
class Home:
    round: Round = field(default_factory=Round)
    """The job's files as last heard of, whether or not they are here."""
    placed: dict[str, Placed] = field(default_factory=dict)
    """By the path in the run directory at which each belongs."""
    setbacks: int = 0
    """As `Round.setbacks`, when the files here were last made those of a round."""

    def has(self, target: str, version: Version) -> bool:
        """Whether it has been put there. The user may have changed or removed it since."""
        return target in self.placed and self.placed[target].id == version.id

    def forget_what_is_not_here(self) -> None:
        here = [v for target, v in layout(self.round.versions).items() if self.has(target, v)]
        self.round = dataclasses.replace(self.round, versions=merge.without_repeats(here))
        targets = layout(self.round.versions)
        for target in [t for t in self.placed if not t.startswith(f"{names.SET_ASIDE}/")]:
            if target not in targets:
                del self.placed[target]


def load(run: RunDir) -> Home:
    try:
        return records.load(Home, read_json(run.own / _FILE) or {})
    except TypeError as error:
        raise LaunchError(f"{run.own / _FILE} is damaged: {error}. Remove it.") from None


def save(run: RunDir, home: Home) -> None:
    write_record(run.own / _FILE, home)


def stamp(status: os.stat_result) -> str:
    """It has no inode, so that it survives a copy of the run directory that keeps times."""
    return f"{status.st_size} {status.st_mtime_ns}"


def layout(versions: Iterable[Version]) -> dict[str, Version]:
    """By path in the run directory. Node 0's version gets a name that several nodes have written,
    and the others get their host's name added."""
    versions = tuple(versions)
    first, targets = merge.view(versions, 0), dict[str, Version]()
    rest = [each for each in versions if first.get(each.name) is not each]
    # `code` may also be the name of a folder that the job has made in $LAUNCH_RUN_DIR.
    for version in (*sorted(first.values(), key=lambda each: each.name[0] != "r"), *rest):
        target = names.shown(version.name)
        if version.kind == "folder":
            targets.setdefault(target, version)
            continue
        if version.name not in first:  # another node has a file where its folder would be
            target = names.set_aside(version.name, version.host)
        while target in targets:
            target = names.from_host(target, version.host)
        targets[target] = version
    return targets
