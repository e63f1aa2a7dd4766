"""Where a node that shares no disk with the client keeps a job's files.

Libraries pass paths from rank 0 to the others, so the job's folders have one path on all nodes:

    RUN/files           $LAUNCH_RUN_DIR
    RUN/code            the code, under its whole path on the client, and what the job writes there
    RUN/aside           what restores have moved out of the way
    RUN/copies          the stash
    RUN/.records/NODE   the node's run directory, with its logs and events

Nodes that share a disk so share all but the last. A backend may give each node a plain run
directory instead. That is then $LAUNCH_RUN_DIR too, and the rest is in its record.
"""

import contextlib
import os
import re
import secrets
import stat
from collections.abc import Iterator

from launcher.files import listing
from launcher.files.listing import Found
from launcher.model import gangs
from launcher.model.files import ASIDE, CODE, ELSEWHERE, RUN
from launcher.model.program import NODES_RECORDS, RECORD
from launcher.node.files.code import SentFiles
from launcher.runs import fetched
from launcher.runs.directory import RunDir
from launcher.runs.files import write_file

_RANKS_FOLDER = re.compile(rf"{RUN}/attempt_\d+(/{gangs.NAME})?(/\d+)?")
_CACHE_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


class Workspace:
    def __init__(self, run: RunDir) -> None:
        self.run = run
        self.is_apart = run.path.parent.name == NODES_RECORDS
        """Whether the job's files are apart from the run directory."""
        self.top = run.path.parent.parent if self.is_apart else run.own
        self.files = self.top / "files" if self.is_apart else run.path
        self.code, self.aside = self.top / "code", self.top / "aside"
        self.stash = self.top / "copies"
        self.archive = self.top / "code.tar.gz"
        self._sent: SentFiles | None = None
        self._project: str | None = None

    def make(self, project: str) -> None:
        """`project` is the client's path of the folder that comes home as `code`."""
        self.top.mkdir(parents=True, exist_ok=True)
        (self.top if self.is_apart else self.run.path).chmod(0o700)
        self.files.mkdir(exist_ok=True)
        self.stash.mkdir(exist_ok=True)
        write_file(self.top / "project", os.fsencode(project))

    def disk(self) -> str:
        """The same for nodes that share these folders."""
        path = self.top / "disk"
        if not path.exists():
            write_file(path, secrets.token_hex(8).encode(), keep=True)
        return path.read_text()

    @property
    def project(self) -> str:
        if self._project is None:
            self._project = ""
            with contextlib.suppress(FileNotFoundError):
                self._project = os.fsdecode((self.top / "project").read_bytes()).rstrip("/")
        return self._project

    @property
    def sent(self) -> SentFiles:
        if self._sent is None:
            self._sent = SentFiles(self.code)
        return self._sent

    # Names and paths.

    def area_of(self, name: str) -> str:
        """The folder of its area."""
        areas = {RUN: self.files, CODE: f"{self.code}{self.project}", ELSEWHERE: self.code}
        return str(areas.get(name.partition("/")[0], self.aside))

    def path_of(self, name: str) -> str:
        return f"{self.area_of(name)}/{name.partition('/')[2]}"

    def name_of(self, path: str) -> str | None:
        for area in (RUN, CODE, ELSEWHERE):
            if f"{path}/".startswith(f"{self.area_of(area)}/"):
                return area + path.removeprefix(self.area_of(area))
        return None

    def in_the_code(self, path: str) -> str:
        """As the list of sent files has it."""
        return path.removeprefix(f"{self.code}/")

    # What is there.

    def listing(
        self, folders: list[str] | None = None, unreadable: list[str] | None = None
    ) -> dict[str, Found]:
        """The job's own files. `folders` is given the path of every folder that was looked in, and
        `unreadable` the paths that are left out for want of permission."""
        closed = [] if unreadable is None else unreadable
        found, seen = {}, [] if folders is None else folders
        seen += [str(self.files), str(self.code)]
        for each in listing.walk(str(self.files), RUN, self._is_ours, closed):
            if stat.S_ISDIR(each[2].st_mode):
                seen.append(each[1])
                if _RANKS_FOLDER.fullmatch(each[0]):
                    continue
            found[each[0]] = each
        for _, path, status in listing.walk(str(self.code), "", self._is_a_cache, closed):
            if stat.S_ISDIR(status.st_mode):
                seen.append(path)
            if not self.sent.is_as_sent(self.in_the_code(path), status):
                name = self.name_of(path) or ""
                if "/" in name and not f"{self.area_of(CODE)}/".startswith(f"{path}/"):
                    found[name] = name, path, status
        return found

    def set_aside(self) -> Iterator[Found]:
        found = listing.walk(str(self.aside), ASIDE, lambda name, path: False)
        return (each for each in found if not stat.S_ISDIR(each[2].st_mode))

    def _is_ours(self, name: str, path: str) -> bool:
        inner = name.removeprefix(f"{RUN}/")
        if inner == RECORD:
            return True
        if self.is_apart:
            return False
        return fetched.is_written_by_us(inner) or ("/" not in inner and self.run.is_our_copy(inner))

    def _is_a_cache(self, name: str, path: str) -> bool:
        """Such as the environment that `uv run` makes, which is no result and suits one node."""
        if name[1:] in self.sent.listed:
            return False
        if name.endswith("/__pycache__"):
            return True
        return os.path.isdir(path) and any(os.path.exists(f"{path}/{m}") for m in _CACHE_MARKS)
