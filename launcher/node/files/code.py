"""Put a job's code in its folder on a node, and keep what the job has written there.

The folder has the same path on every resume, and ranks run in it. So it holds two kinds of file:
those that were sent, which the next archive replaces, and those that the job made or changed,
which must never be lost. A list of what was sent tells them apart.

For a folder named `code`, the steps are these, and each ends with a rename:

1. Unpack into `.code.part`, write its list to `.code.next.json`, and call it `.code.new`.
2. Move each of the job's files from `code` to `.code.new`.
3. Call `code` `.code.old`, then call `.code.new` `code`.
4. Call `.code.next.json` `.code.sent.json`.

A file of the job's is always in `code` or `.code.new`, and neither is ever removed. So after a
kill, the next call undoes step 1 if that was not finished, and otherwise does the remaining steps.
"""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import stat
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from launcher import interpreter
from launcher.errors import LaunchError
from launcher.model.shipment import NewFile
from launcher.runs.files import is_a_real_folder, write_file

_FOLDER = "folder"
_MOST_LINES = 5


@dataclass(frozen=True)
class _Sent:
    contents: str
    """As `_contents` gives them."""
    size: int = 0
    modified: int = 0


_List = dict[str, _Sent]
"""By the path within the folder. It has the folders above each of its paths too."""


class _Places:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.part = folder.with_name(f".{folder.name}.part")
        self.new = folder.with_name(f".{folder.name}.new")
        self.old = folder.with_name(f".{folder.name}.old")
        self.sent_list = folder.with_name(f".{folder.name}.sent.json")
        self.next_list = folder.with_name(f".{folder.name}.next.json")


def unpack(archive: IO[bytes], folder: Path, earlier: Path | None = None) -> list[str]:
    """Make `folder` hold the tar file `archive`, and whatever the job has made or changed there.

    The job's version of a file wins over a sent one. What was only sent before is dropped. Nothing
    is written through a link. Returns lines for the console.

    `earlier` is a folder that was unpacked with no list. It is taken over if `folder` does not
    exist, and whatever `archive` lacks then counts as the job's.

    Raises OSError, or LaunchError for a bad archive. After an error or a kill, call it again before
    any rank runs. `archive` must be seekable, and only one call may work on `folder` at a time.
    """
    places = _Places(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    lines = _finish(places)
    if not os.path.lexists(folder):
        places.sent_list.unlink(missing_ok=True)  # it tells of a folder that has been removed
        if earlier is not None and earlier.is_dir():
            os.rename(earlier, folder)
    try:
        lines += _prepare(archive, places)
    except (OSError, LaunchError):
        _undo_preparing(places)
        raise
    lines += _finish(places)
    lines = list(dict.fromkeys(lines))
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more such files in {folder}"]
    return lines


class SentFiles:
    """Tells what was sent to `folder` from what the job has made or changed there."""

    def __init__(self, folder: Path) -> None:
        self.places = _Places(folder)
        self.listed = _read_list(self.places.sent_list) or {}
        self.compared: dict[tuple[str, int], bool] = {}

    def is_as_sent(self, path: str, status: os.stat_result) -> bool:
        """`path` is relative to the folder."""
        sent = self.listed.get(path)
        if sent is None or stat.S_ISDIR(status.st_mode):
            return _lists_a_folder(self.listed, path)
        if (status.st_size, status.st_mtime_ns) == (sent.size, sent.modified):
            return True
        key = path, status.st_mtime_ns
        if key not in self.compared:
            with contextlib.suppress(FileNotFoundError):
                self.compared[key] = _has_contents(self.places.folder / path, sent)
        return self.compared.get(key, False)

    def put_back(self, archive: Path, paths: set[str]) -> None:
        """Unpack any of these that the archive has, now that the job's version of each is gone."""
        with tarfile.open(archive) as tar:
            for member in tar:
                path = _path_within(member.name)
                target = self.places.folder / path
                if path in paths and target.parent.is_dir() and not os.path.lexists(target):
                    self.listed[path] = _extract_one(tar, member, target)
        write_file(self.places.sent_list, _as_json(self.listed).encode())

    def update(self, files: Iterable[NewFile]) -> list[str]:
        """Bring some files up to date, while no rank runs. Returns lines for the console."""
        lines = []
        for file in files:
            path = _path_within(file.path)
            if not self._update(path, file):
                lines.append(
                    f"the job has written its own /{path}, which is used in place of yours"
                )
        write_file(self.places.sent_list, _as_json(self.listed).encode())
        return lines

    def _update(self, path: str, file: NewFile) -> bool:
        """Returns False if the job's own file is in the way."""
        top, target = self.places.folder, self.places.folder / path
        above = [top / each for each in _down_to(path)[:-1]]
        if any(os.path.lexists(each) and not is_a_real_folder(each) for each in above):
            return False
        contents = f"sha256 {hashlib.sha256(file.data).hexdigest()}"
        exists = os.path.lexists(target)
        # Another node may share the folder, and have been here first.
        is_new = (
            exists
            and not file.is_removed
            and _has_contents(target, _Sent(contents, len(file.data)))
        )
        if exists and not is_new and not self._is_a_sent_file(path):
            return file.is_removed
        if file.is_removed:
            target.unlink(missing_ok=True)
            self.listed.pop(path, None)
        else:
            self.listed |= dict.fromkeys(_down_to(path)[:-1], _Sent(_FOLDER))
            self.listed[path] = _Sent(contents, len(file.data))
            if not is_new:
                target.parent.mkdir(parents=True, exist_ok=True)
                write_file(target, file.data)
            target.chmod(file.mode & 0o777)
        if not is_new:
            interpreter.drop_bytecode(target)
        self.compared.clear()
        return True

    def _is_a_sent_file(self, path: str) -> bool:
        status = (self.places.folder / path).lstat()
        return stat.S_ISREG(status.st_mode) and self.is_as_sent(path, status)


# The steps.


def _prepare(archive: IO[bytes], places: _Places) -> list[str]:
    """Step 1. It only reads the job's folder."""
    places.part.mkdir()
    try:
        sent, lines = _extract(archive, places.part)
    except (tarfile.TarError, EOFError, zlib.error, OverflowError, ValueError) as error:
        raise LaunchError(f"the code that was sent is damaged: {error}. Submit again.") from None
    if places.folder.is_dir():
        overruled = _overruled(places.folder, _read_list(places.sent_list), sent)
        for path in sorted(overruled):
            if not _has_contents(places.folder / path, sent[path]):
                lines.append(
                    f"the job has written its own /{path}. That is used in place of yours, "
                    "unless you have removed it from `code` in the run directory"
                )
        # They stay off the list even if they are equal, or a later archive would drop them.
        sent = {path: each for path, each in sent.items() if overruled.isdisjoint(_down_to(path))}
    places.next_list.write_text(_as_json(sent))
    os.rename(places.part, places.new)
    return lines


def _undo_preparing(places: _Places) -> None:
    if os.path.lexists(places.part):
        places.next_list.unlink(missing_ok=True)  # first: alone, it would mean that step 4 is due
        remove(places.part)


def _finish(places: _Places) -> list[str]:
    """Whichever of steps 2 to 4 are due. It may be repeated."""
    _undo_preparing(places)
    lines = []
    if places.new.is_dir():
        if os.path.lexists(places.folder):
            lines = _retire_the_old_copy(places)
        os.rename(places.new, places.folder)
    if places.next_list.exists():
        os.replace(places.next_list, places.sent_list)
    remove(places.old)
    return lines


def _retire_the_old_copy(places: _Places) -> list[str]:
    before, sent = _read_list(places.sent_list), _read_list(places.next_list) or {}
    for path in list(_of_the_job(places.folder, before, sent)):
        _move(path, places.folder, places.new)
    places.new.chmod(stat.S_IMODE(places.folder.stat().st_mode) | stat.S_IRWXU)
    if before is not None or _has_only(places.folder, sent):
        remove(places.old)
        os.rename(places.folder, places.old)
        return []
    # With no list, a file that differs may be older code or a newer checkpoint.
    names = (f"{places.folder.name}-replaced-{number}" for number in itertools.count(1))
    kept = next(each for each in map(places.folder.with_name, names) if not os.path.lexists(each))
    os.rename(places.folder, kept)
    return [f"the files that the new code replaces are kept in {kept}, in case the job wrote them"]


def _as_json(sent: _List) -> str:
    return json.dumps({path: [one.contents, one.size, one.modified] for path, one in sent.items()})


def _read_list(file: Path) -> _List | None:
    """None if there is none, or it is damaged."""
    try:
        return {path: _Sent(*row) for path, row in json.loads(file.read_text()).items()}
    except (FileNotFoundError, ValueError, TypeError, AttributeError):
        return None


# Whose is each file?


def _of_the_job(top: Path, before: _List | None, sent: _List, inside: str = "") -> Iterator[str]:
    """The paths in the old copy that the job made or changed. A folder stands for all that it has.
    `before` is that copy's list, and `sent` is the new one's."""
    for name in sorted(os.listdir(top / inside)):
        path = os.path.join(inside, name)
        if _is_compiled(path):
            continue
        if is_a_real_folder(top / path):
            is_shared = _lists_a_folder(before or {}, path) or _lists_a_folder(sent, path)
            if is_shared or name == "__pycache__":
                yield from _of_the_job(top, before, sent, path)
            else:
                yield path
        elif before is None:
            if path not in sent:
                yield path
        elif path not in before or not _has_contents(top / path, before[path]):
            yield path
        elif path not in sent and _was_written_again(top / path, before[path]):
            yield path  # a result that came out the same, of which this is now the only copy


def _overruled(top: Path, before: _List | None, sent: _List) -> set[str]:
    """The sent paths that give way to the job's."""
    found = set()
    for path in _of_the_job(top, before, sent):
        if path in sent:
            found.add(path)
        for above in _down_to(path)[:-1]:
            if above in sent and not _lists_a_folder(sent, above):
                found.add(above)
    return found


def _has_only(top: Path, sent: _List, inside: str = "") -> bool:
    """Whether removing a folder would lose nothing, because the same has been sent again."""
    for name in os.listdir(top / inside):
        path = os.path.join(inside, name)
        if is_a_real_folder(top / path):
            if not _has_only(top, sent, path):
                return False
        elif not _is_compiled(path) and not (
            path in sent and _has_contents(top / path, sent[path])
        ):
            return False
    return True


def _is_compiled(path: str) -> bool:
    """Python trusts such a file by its source's size and second, which an edit may not change."""
    return path.endswith(".pyc") and PurePosixPath(path).parent.name == "__pycache__"


def _lists_a_folder(listed: _List, path: str) -> bool:
    return path in listed and listed[path].contents == _FOLDER


def _was_written_again(file: Path, sent: _Sent) -> bool:
    return not file.is_symlink() and file.lstat().st_mtime_ns != sent.modified


def _has_contents(path: Path, sent: _Sent) -> bool:
    status = path.lstat()
    if stat.S_ISREG(status.st_mode) and status.st_size != sent.size:
        return False  # which spares us reading a large checkpoint
    try:
        return _contents(path) == sent.contents
    except PermissionError:
        return False


def _contents(path: Path) -> str:
    """A text that is equal for two paths if they hold the same. It does not follow a link."""
    mode = path.lstat().st_mode
    if stat.S_ISDIR(mode):
        return _FOLDER
    if stat.S_ISLNK(mode):
        return f"link to {os.readlink(path)}"
    if not stat.S_ISREG(mode):
        return "special"
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return f"sha256 {digest.hexdigest()}"


# Reading the archive. Python has filters only from 3.10.12 on, and they refuse absolute links.


def _extract(archive: IO[bytes], top: Path) -> tuple[_List, list[str]]:
    """Fill the empty folder `top`. Returns its list, and lines for the console."""
    sent: _List = {}
    lines = []
    with tarfile.open(fileobj=archive) as tar:
        for member in tar:
            path = _path_within(member.name)
            if not path:
                continue
            if obstacle := _make_folders_above(path, top, sent):
                # A script may be named by way of a link, and then is sent under both of its names.
                if not (top / path).exists():
                    lines.append(f"/{path} was not unpacked, because /{obstacle} is not a folder")
                continue
            if path in sent and member.isdir() != _lists_a_folder(sent, path):
                raise ValueError(f"{path} is in it both as a folder and as a file")
            sent[path] = _extract_one(tar, member, top / path)
    return sent, lines


def _path_within(name: str) -> str:
    parts = PurePosixPath(name.lstrip("/")).parts
    if ".." in parts:
        raise ValueError(f"{name} leads out of its folder")
    return "/".join(parts)


def _make_folders_above(path: str, top: Path, sent: _List) -> str | None:
    """Returns the link or file that is in the way, if there is one."""
    for above in _down_to(path)[:-1]:
        if above not in sent:
            (top / above).mkdir()
            sent[above] = _Sent(_FOLDER)
        elif not _lists_a_folder(sent, above):
            return above
    return None


def _extract_one(tar: tarfile.TarFile, member: tarfile.TarInfo, target: Path) -> _Sent:
    mode = member.mode & 0o777
    if member.isdir():
        target.mkdir(exist_ok=True)
        target.chmod(mode | stat.S_IRWXU)  # or nothing could be put in it
        return _Sent(_FOLDER)
    target.unlink(missing_ok=True)  # an earlier member of that name may be a link
    if member.issym():
        target.symlink_to(member.linkname)
        return _Sent(_contents(target))
    source = None
    if member.isreg() or member.islnk():  # a hard link becomes a copy of the member that it names
        with contextlib.suppress(KeyError, RecursionError):
            source = tar.extractfile(member)
    if source is None:
        raise ValueError(f"{member.name} is not a file, a folder or a link")
    with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        shutil.copyfileobj(source, file)
    contents = _contents(target)
    target.chmod(mode)
    os.utime(target, (member.mtime, member.mtime))
    status = target.stat()
    return _Sent(contents, status.st_size, status.st_mtime_ns)


# Moving and removing, never through a link.


def _down_to(path: str) -> list[str]:
    """For a/b/c, that is a, a/b and a/b/c."""
    return list(itertools.accumulate(path.split("/"), os.path.join))


def _move(path: str, old: Path, new: Path) -> None:
    """Rename one of the job's paths into the new copy. What was sent gives way to it."""
    for above in _down_to(path)[:-1]:
        if not is_a_real_folder(new / above):
            remove(new / above)
            (new / above).mkdir(stat.S_IMODE((old / above).stat().st_mode) | stat.S_IRWXU)
    source, target = old / path, new / path
    remove(target)
    _make_writable(source.parent)
    if is_a_real_folder(source) and not os.access(source, os.W_OK):
        mode = stat.S_IMODE(source.stat().st_mode)
        _make_writable(source)  # renaming a folder rewrites its `..`
        os.rename(source, target)
        target.chmod(mode)
    else:
        os.rename(source, target)


def _make_writable(folder: Path) -> None:
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        folder.chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IRWXU)


def remove(path: Path) -> None:
    """It need not exist."""
    if not is_a_real_folder(path):
        path.unlink(missing_ok=True)
        return
    _make_writable(path)
    for name in os.listdir(path):
        remove(path / name)
    path.rmdir()
