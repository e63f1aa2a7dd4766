"""The code that a job sends to nodes which share no disk with the client."""

from typing import Literal

from launcher.model.light import dataclass

Reason = Literal[
    "ignored", "launchignore", "credential", "environment", "run", "link", "home", "outside"
]
BECAUSE: dict[Reason, str] = {
    "ignored": "git ignores it",
    "launchignore": ".launchignore lists it",
    "credential": "it looks like a credential",
    "environment": "it is an environment or a cache",
    "run": "it holds runs",
    "link": "it is a link to something that is not sent",
    "home": "the home folder is never sent as a project",
    "outside": "it is outside the project",
}


@dataclass(frozen=True)
class LeftOut:
    """A file or a folder that the client has, and the nodes are not sent."""

    path: str
    reason: Reason
    is_partial: bool = False
    """It stands for some of what is in that folder."""
    is_a_package: bool = False


@dataclass(frozen=True)
class NamedPath:
    """A path in one of the job's arguments or variables."""

    written: str
    sent_as: str = ""
    """Its path in the archive, if the ranks are to be given the copy."""


@dataclass(frozen=True)
class Package:
    """What an import finds in a source folder of the client's."""

    name: str
    path: str
    """Its folder, or its one file."""


@dataclass(frozen=True)
class Distribution:
    """What `importlib.metadata` says of an editable install."""

    name: str
    version: str
    entry_points: str = ""


@dataclass(frozen=True)
class Imports:
    """How ranks come to import what was sent, whatever their node has installed."""

    packages: tuple[Package, ...] = ()
    """These outrank any install on the node."""
    likely: tuple[Package, ...] = ()
    """In a `src` folder, and not installed on the client. They outrank only editable installs."""
    folders: tuple[str, ...] = ()
    """Those on the client's `sys.path`."""
    distributions: tuple[Distribution, ...] = ()
    unsent: tuple[Package, ...] = ()
    """Editable packages that the program imports from outside the project."""


@dataclass(frozen=True)
class NewFile:
    """One of the code's files, as it is now."""

    path: str
    data: bytes = b""
    mode: int = 0o644
    is_removed: bool = False


@dataclass(frozen=True)
class Shipment:
    """The code that goes to the nodes, and how the job looked on the client. Paths are the
    client's."""

    python: str
    command: tuple[str, ...]
    roots: tuple[str, ...] = ()
    """The folders that files come from, the project's first."""
    listed: tuple[str, ...] = ()
    """The script, and `job.send`. They go even if a rule would leave them out."""
    files: int = 0
    size: int = 0
    left_out: tuple[LeftOut, ...] = ()
    """Where there are very many, only some."""
    named: tuple[NamedPath, ...] = ()
    """Those that lead into the project, and are either moved to the copy or worth a remark."""
    imports: Imports = Imports()

    def __str__(self) -> str:
        if not self.roots:
            return "no code is sent"
        return f"sends {self.files} files, {self.size / 1e6:.1f} MB, from {', '.join(self.roots)}"
