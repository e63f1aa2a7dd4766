"""How a client reaches a node over a byte stream, such as ssh's, when they share no disk.

The node keeps a run directory of its own. The job goes in, and what is written there comes out.
The client says what it already has, so it can go away and attach again, and miss nothing.
"""

import base64
import re
from dataclasses import dataclass, field
from typing import Any

from launcher.model.records import Codec
from launcher.model.report import Report

LINE_LIMIT = 64 << 20
MIRRORED = re.compile(
    r"attempt_\d+/(plan\.json|evidence\.json|filtered_\w+\.log|(dumps|\d+)/\w[\w.-]*)", re.ASCII
)
"""The files that come out. A client writes no others, whatever a node sends."""


def is_appended_to(name: str) -> bool:
    return name.endswith((".log", ".jsonl"))


def as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def as_bytes(text: str) -> bytes:
    return base64.b64decode(text)


@dataclass(frozen=True)
class Attach:
    version: str
    run_dir: str
    """On the node."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the files that the client has."""
    job: dict[str, Any] | None = None
    """Given until the node has first answered. It starts the job unless it has already."""
    files: dict[str, str] = field(default_factory=dict)
    """To go into the run directory with the job."""


@dataclass(frozen=True)
class Request:
    action: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Chunk:
    name: str
    offset: int
    data: str
    is_last: bool = False
    """Of a file that is replaced as a whole."""


@dataclass(frozen=True)
class Events:
    """They come after all that had been written before them."""

    events: tuple[dict[str, Any], ...]


@dataclass(frozen=True)
class Said:
    text: str


@dataclass(frozen=True)
class CaughtUp:
    pass


@dataclass(frozen=True)
class Over:
    """The node has ended, and everything has been sent."""

    report: Report | None = None
    is_its_own: bool = False
    """The report is not the job's: the node left early."""
    problem: str = ""


ToNode = Attach | Request
FromNode = Chunk | Events | Said | CaughtUp | Over
TO_NODE: Codec[ToNode] = Codec(ToNode)
FROM_NODE: Codec[FromNode] = Codec(FromNode)
