"""Remove a run directory, and nothing that is not that run's."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from launcher.model.program import RECORD
from launcher.runs import catalog
from launcher.runs.directory import CONFIG, EVENTS, FOUND, INFO, REPORT, SOURCE, RunDir
from launcher.runs.files import is_a_real_folder, read_json, write_json


def note_what_is_there(run: RunDir) -> None:
    """Call this before a run is first started in a folder."""
    names = sorted(set(os.listdir(run.path)) - {RECORD})
    write_json(run.own / FOUND, {"names": names}, keep=True)


def note_what_was_there(run: RunDir) -> None:
    """For a run of an earlier release, before anything is added to its folder."""
    write_json(run.own / FOUND, {"names": found_there(run)}, keep=True)


def found_there(run: RunDir) -> list[str]:
    """What the folder had before the run, by name."""
    if stored := read_json(run.own / FOUND):
        return list(stored["names"])
    # Earlier releases kept no list. A folder that is named by the run's id is one that they made.
    info = run.info()
    if info.get("id") == run.path.name and not any(
        "run.id=" in o for o in info.get("overrides", ())
    ):
        return []
    # In any other, a file that is not surely theirs may have been there before.
    return sorted(set(os.listdir(run.path)) - _of_an_earlier_release(run))


def _of_an_earlier_release(run: RunDir) -> set[str]:
    names = {RECORD, INFO, EVENTS, REPORT, SOURCE, "requests", ".nodes", ".alive", ".reserve"}
    names |= {run.attempt(number).name for number in run.attempts()}
    with contextlib.suppress(OSError):
        config = (run.path / CONFIG).read_bytes()
        if config.startswith(b"# format: "):
            names |= {CONFIG, "code"} if b"  snapshot: true\n" in config else {CONFIG}
    return names


def is_in_the_users_folder(run: RunDir) -> bool:
    return bool(found_there(run))


def made_by_launch(run: RunDir) -> list[Path]:
    """The entries of the directory that are surely ours. The record is last."""
    found = set(found_there(run))
    paths = [run.attempt(number) for number in run.attempts()]
    for path in sorted(run.path.iterdir()):
        is_our_link = path.is_symlink() and os.readlink(path).startswith(f"{RECORD}/")
        if is_our_link or (path.is_file() and run.is_our_copy(path.name)):
            paths.append(path)
    if run.is_of_an_earlier_release:
        names = _of_an_earlier_release(run) - {RECORD, INFO, "code"}
        paths += [run.path / name for name in (*sorted(names), INFO)]
    return [path for path in paths if path.name not in found] + [run.own]


def contents(run: RunDir) -> list[Path]:
    """The entries of the directory that go with the run. In a folder that was the user's before,
    nobody can tell the script's files from those that the user has added since, so all stay."""
    if is_in_the_users_folder(run):
        return made_by_launch(run)
    last = (RECORD, INFO)  # a removal that is cut short leaves a run that can be removed again
    return sorted(run.path.iterdir(), key=lambda path: path.name in last)


def files_below(path: Path) -> Iterator[Path]:
    """Every file and link there, and each folder after what is in it. Other runs are left out,
    with all that they hold."""
    if is_a_real_folder(path):
        is_of_another = catalog.holds_a_run(path) or os.path.isdir(path / RECORD)  # or a sweep
        if is_of_another and path.name != RECORD:
            return
        for each in sorted(path.iterdir(), key=lambda each: each.name == INFO):
            yield from files_below(each)
    if os.path.lexists(path):
        yield path


def remove(run: RunDir, entries: list[Path]) -> None:
    """Remove these entries of the directory, and then the directory if it is empty."""
    _remove(entries)
    _remove_if_empty(run.path)


def take_back(run: RunDir, is_our_folder: bool) -> None:
    """Leave no trace of a run that was never started."""
    if is_our_folder:
        shutil.rmtree(run.path, ignore_errors=True)
        return
    with contextlib.suppress(OSError):
        _remove(made_by_launch(run))


def _remove(entries: list[Path]) -> None:
    for entry in entries:
        for path in files_below(entry):
            if is_a_real_folder(path):
                _remove_if_empty(path)
            else:
                path.unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
