"""Whether one file or folder is sent: what git, `.launchignore` and its own looks say of it."""

import contextlib
import dataclasses
import fnmatch
import os
import pwd
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pathspec

from launcher import git
from launcher.errors import LaunchError
from launcher.model.program import RECORD
from launcher.model.shipment import Reason
from launcher.shipping.credentials import holds_a_private_key, looks_like_a_credential

OWN_RULES = ".launchignore"
_NEVER_MISSED = (".git", "__pycache__", ".ipynb_checkpoints", ".DS_Store")
_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_OUR_GITIGNORE = b"# Written by launch."
_WHAT_GIT_WOULD_TRACK = ("ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard")


def _homes() -> list[Path]:
    homes = [os.path.expanduser("~")]
    with contextlib.suppress(KeyError):  # a container's user may have no entry
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    return [Path(os.path.realpath(home)) for home in homes if os.path.isabs(home)]


def holds_home(folder: str | Path) -> bool:
    """Whether it is the home folder, or one above that."""
    return any(home.is_relative_to(os.path.realpath(folder)) for home in _homes())


def is_never_missed(path: Path) -> bool:
    """A folder that lacks only such things still counts as whole."""
    return path.name in _NEVER_MISSED


def why_no_code(folder: Path) -> Reason | None:
    def has(name: str) -> bool:
        return os.path.exists(folder / name)

    if folder.name == RECORD or has(RECORD) or (has("run.json") and has("config.yaml")):
        return "run"
    if folder.name == "node_modules" or any(map(has, _MARKS_OF_AN_ENVIRONMENT)):
        return "environment"
    if os.path.isfile(folder / ".gitignore") and os.access(folder / ".gitignore", os.R_OK):
        if (folder / ".gitignore").read_bytes().startswith(_OUR_GITIGNORE):
            return "run"
    return None


@dataclass(frozen=True)
class _IgnoreFile:
    folder: Path
    lines: tuple[str, ...]
    spec: pathspec.GitIgnoreSpec

    @classmethod
    def read(cls, file: Path, sparing: Path | None = None) -> "tuple[_IgnoreFile, ...]":
        """None or one. Lines that match the folder `sparing` as a whole are dropped."""
        if not os.path.isfile(file):
            return ()
        try:
            lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
            lines = [line for line in lines if line.strip()]
            if sparing:
                name = f"{sparing.relative_to(file.parent)}/"
                lines = [line for line in lines if not _compiled([line]).match_file(name)]
            return (cls(file.parent, tuple(lines), _compiled(lines)),)
        except OSError as error:
            raise LaunchError(f"cannot read {file}: {error.strerror}. Make it readable.") from None
        except ValueError as error:
            raise LaunchError(f"cannot read {file}: {error}. Correct that line.") from None

    def name_of(self, path: Path, is_folder: bool) -> str:
        return "/".join(path.parts[len(self.folder.parts) :]) + ("/" if is_folder else "")

    @property
    def exceptions(self) -> list[str]:
        """What its `!` lines name."""
        return [line[1:].strip().strip("/") for line in self.lines if line.startswith("!")]


def _compiled(lines: Iterable[str]) -> pathspec.GitIgnoreSpec:
    return pathspec.GitIgnoreSpec.from_lines(lines)


def _deciding_line(files: tuple[_IgnoreFile, ...], path: Path, is_folder: bool) -> str:
    """The line that has the last word on a path, or nothing. Inner files outrank outer ones."""
    for file in reversed(files):
        index = file.spec.check_file(file.name_of(path, is_folder)).index
        if index is not None:
            return file.lines[index]
    return ""


@dataclass(frozen=True)
class _GitListing:
    tracked: frozenset[Path]
    unignored: frozenset[Path]
    """With the folders above them."""

    @classmethod
    def ask(cls, folder: Path) -> "_GitListing | None":
        answer = git.ask(folder, *_WHAT_GIT_WOULD_TRACK, patience=None)
        if answer is None:
            return None
        tracked, unignored = set(), {folder}
        for row in filter(None, answer.split(b"\0")):
            path = folder / os.fsdecode(row[2:])
            if not row.startswith(b"?"):
                tracked.add(path)
            while path not in unignored:
                unignored.add(path)
                path = path.parent
        return cls(frozenset(tracked), frozenset(unignored))


@dataclass(frozen=True)
class Rules:
    """Those that hold in one folder. All paths are real ones, with no link in their folders."""

    root: Path
    own: tuple[_IgnoreFile, ...] = ()
    listing: _GitListing | None = None
    gitignores: tuple[_IgnoreFile, ...] = ()
    """They stand in for the listing where git cannot be asked."""

    @classmethod
    def above(cls, root: Path) -> "Rules":
        """What the checkout around a folder says of the files in it. The folder itself is wanted,
        so a line that ignores all of it does not count."""
        rules = cls(root)
        top = next((up for up in (root, *root.parents) if os.path.exists(up / ".git")), root)
        for folder in reversed(root.parents):
            if folder.is_relative_to(top):
                own = rules.own + _IgnoreFile.read(folder / OWN_RULES, root)
                gitignores = rules.gitignores + _IgnoreFile.read(folder / ".gitignore", root)
                rules = cls(root, own, None, gitignores)
        if top != root and git.ask(root, "check-ignore", "-q", "--no-index", ".") is None:
            return dataclasses.replace(rules, listing=_GitListing.ask(root))
        return rules

    def inside(self, folder: Path) -> "Rules":
        listing, gitignores = self.listing, self.gitignores
        if os.path.exists(folder / ".git"):
            listing, gitignores = _GitListing.ask(folder), ()
        if listing is None:
            gitignores += _IgnoreFile.read(folder / ".gitignore")
        own = self.own + _IgnoreFile.read(folder / OWN_RULES)
        return Rules(self.root, own, listing, gitignores)

    def why_not(self, path: Path, is_folder: bool) -> Reason | None:
        """None if it is sent."""
        line = _deciding_line(self.own, path, is_folder)
        if line and not line.startswith("!"):
            return "launchignore"
        exception = line[1:].strip()
        if not is_folder and self._is_a_credential(path):
            # `!config/` and `!*.json` were not written with a credential in mind.
            if Path(exception).name != path.name and not _is_about_credentials(exception):
                return "credential"
        if self._git_ignores(path, is_folder) and not self._overrules_git(exception, path):
            return "ignored"
        return None

    def is_named(self, path: Path) -> bool:
        """Whether a `!` line has that very file's name."""
        line = _deciding_line(self.own, path, False)
        return line.startswith("!") and Path(line[1:].strip()).name == path.name

    def may_send_from(self, folder: Path) -> bool:
        """Whether a `!` line could take something out of a folder that is left out."""
        is_known_to_git = self.listing is not None and folder in self.listing.unignored
        for file in self.own:
            inside = file.name_of(folder, is_folder=True)
            if any(is_known_to_git or each.startswith(inside) for each in file.exceptions):
                return True
        return False

    def _is_a_credential(self, file: Path) -> bool:
        if self.listing and file in self.listing.tracked:
            return False
        within = Path(*file.parts[len(self.root.parts) - 1 :])
        return looks_like_a_credential(within) or holds_a_private_key(file)

    def _git_ignores(self, path: Path, is_folder: bool) -> bool:
        if self.listing:
            return path not in self.listing.unignored
        line = _deciding_line(self.gitignores, path, is_folder)
        return bool(line) and not line.startswith("!")

    def _overrules_git(self, exception: str, path: Path) -> bool:
        """After `*`, the line `!src/` only undoes that. It does not ask for what git ignores."""
        if not exception:
            return False
        name = Path(exception).name
        if name.strip("*") and fnmatch.fnmatchcase(path.name, name):
            return True
        for file in self.own:
            inside = file.name_of(path, is_folder=False)
            if any(each.include and each.match_file(inside) for each in file.spec.patterns):
                return False
        return True


def _is_about_credentials(pattern: str) -> bool:
    """As `*.pem`, `.env*` and `secrets/` are."""
    return looks_like_a_credential(Path(pattern.rstrip("*"))) or Path(pattern).name == "secrets"


def is_private(target: Path) -> bool:
    """For a file outside the project, to which a link leads. Programs keep their logins in the
    home folder's hidden files, under too many names to list."""
    for home in _homes():
        if target.is_relative_to(home) and target.relative_to(home).parts[0].startswith("."):
            return True
    return looks_like_a_credential(target) or holds_a_private_key(target)
