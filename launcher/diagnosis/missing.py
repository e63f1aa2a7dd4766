"""Explain a failure by what a rank lacks: a file that was not sent, or a package."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from launcher.model.evidence import RankEvidence
from launcher.model.shipment import BECAUSE, LeftOut, Shipment

_NO_MODULE = re.compile(r"No module named '?([\w.]+\w)")
_NO_NAME = re.compile(
    r"cannot import name '(\w+)' from (?:partially initialized module )?'([\w.]+)'"
)
_SAYS_IT_IS_ABSENT = re.compile(
    r"No such file|FileNotFound|not found|(not|n't) (exist|find|open|load)|not a local folder",
    re.IGNORECASE,
)
_QUOTED = re.compile(r"""'([^'\n\0]+)'|"([^"\n\0]+)\"""")
_WORD = re.compile(r"""[^\s'"`:,;=()\[\]\0]+""")
_LAST_LINES = 8


@dataclass(frozen=True)
class Setting:
    """Where the ranks of one node run."""

    cwd: str
    python: str | None
    """None if the command starts one of its own choice."""
    is_remote: bool
    shipment: Shipment | None
    code_prefix: str
    exists: Callable[[str], bool]
    """On this node."""


def advice(rank: RankEvidence, setting: Setting) -> str:
    """Empty unless the rank's own words name something that it lacks."""
    said = _last_words(rank)
    if found := _NO_MODULE.search(said):
        return _unsent_module(found[1], setting) or _no_package(found[1], rank, setting)
    if found := _NO_NAME.search(said):
        return _unsent_module(f"{found[2]}.{found[1]}", setting)
    if setting.shipment and setting.shipment.roots:
        for path in _paths_in(said):
            if text := _unsent_file(path, setting.shipment, setting):
                return text
    return ""


def _last_words(rank: RankEvidence) -> str:
    if rank.start_error:
        return rank.start_error
    if rank.error:
        return "\n".join([f"{rank.error.type}: {rank.error.message}", rank.error.origin])
    if rank.exit_code and rank.exit_code > 0:  # a shell, or a program that prints its own errors
        return "\n".join(reversed(rank.stderr.splitlines()[-_LAST_LINES:]))
    return ""


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _shown(path: str, setting: Setting) -> str:
    return path.removeprefix(f"{setting.cwd.removeprefix(setting.code_prefix)}/")


def _not_sent(left_out: LeftOut, path: str, setting: Setting) -> str:
    name = _shown(path if left_out.is_partial else left_out.path, setting)
    because = BECAUSE[left_out.reason]
    if left_out.is_partial and left_out.reason != "home":  # so it is not known to be one of them
        folder = _shown(left_out.path, setting)
        fact = f"Some of {folder} was not sent to the nodes. If {name} is among that, {because}."
    else:
        fact = f"{name} was not sent to the nodes, because {because}."
    return f"{fact} To send it, add 'job.send=[{name}]'."


# Files.


def _paths_in(text: str) -> Iterator[str]:
    """What may be one, on the lines that say that something is absent."""
    for line in filter(_SAYS_IT_IS_ABSENT.search, text.splitlines()):
        quoted = [single or double for single, double in _QUOTED.findall(line)]
        for word in (*quoted, *(word.rstrip(".") for word in _WORD.findall(line))):
            if word.strip("/."):
                yield word


def _unsent_file(written: str, shipment: Shipment, setting: Setting) -> str:
    here = os.path.normpath(os.path.join(setting.cwd, written))
    if setting.exists(here):
        return ""
    is_in_the_copy = _is_within(here, setting.code_prefix)
    path = here.removeprefix(setting.code_prefix)
    is_in_the_project = any(_is_within(path, root) for root in shipment.roots)
    if not is_in_the_copy and setting.exists(setting.code_prefix + path):
        return (
            f"{path} is a path of your machine, which this node lacks. Write it relative to the "
            "working directory or to the script, so that it leads to the copy that was sent."
        )
    # The innermost entry knows best. One for part of a folder would fit any word.
    is_a_path = "/" in written or "." in written
    for each in sorted(shipment.left_out, key=lambda each: -len(each.path)):
        if _is_within(path, each.path) and (is_a_path or not each.is_partial):
            text = _not_sent(each, path, setting)
            return f"{text} Or put it on the nodes, and give its whole path there."
    if is_in_the_copy and not is_in_the_project and "/" in written:
        return _not_sent(LeftOut(path, "outside"), path, setting)
    if not is_in_the_copy and is_in_the_project:
        return (
            f"{path} is a path of your machine, which this node lacks. For output, use a relative "
            "path, or one in $LAUNCH_RUN_DIR."
        )
    return ""


# Packages.


def _unsent_module(module: str, setting: Setting) -> str:
    """For a module of the project's own that was left out, such as a compiled one."""
    shipment = setting.shipment
    if not shipment:
        return ""
    top, *inside = module.split(".")
    imports = shipment.imports
    for package in imports.unsent:
        if package.name == top and not inside:
            return _not_sent(LeftOut(package.path, "outside"), package.path, setting)
    searched = [setting.cwd.removeprefix(setting.code_prefix), *imports.folders, *shipment.roots]
    searched += map(os.path.dirname, shipment.listed[:1])
    stems = [os.path.join(folder, top, *inside) for folder in searched]
    for package in (*imports.packages, *imports.likely):
        if package.name == top:
            stems.append(os.path.join(package.path, *inside))
    for each in shipment.left_out:
        stem, file = each.path, os.path.basename(each.path)
        if file.endswith((".py", ".so")):
            stem = os.path.join(os.path.dirname(each.path), file.partition(".")[0])
        elif not (inside or each.is_a_package):  # `wandb/` has logs, and is no module
            continue
        if stem in stems and not each.is_partial:
            return _not_sent(each, each.path, setting)
    return ""


def _no_package(module: str, rank: RankEvidence, setting: Setting) -> str:
    python = (rank.error and rank.error.python) or setting.python
    who = f"The rank ran in {python}, which" if python else "The Python that the command started"
    text = f"{who} has no {module}. Install it there, or choose another Python with job.python"
    if setting.is_remote:
        text += ", or activate an environment in backend.setup"
    if setting.shipment and any(each.reason == "home" for each in setting.shipment.left_out):
        text += ". If it is a file in your home folder, list it in job.send"
    return f"{text}."
