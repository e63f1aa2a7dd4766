"""Read the stacks that Python prints: tracebacks, and faulthandler's dumps."""

import dataclasses
import re
from collections.abc import Iterable

from launcher.model.evidence import Error, Frame

_FRAME = re.compile(r'^(?:\[rank\d+\]: )? +File "(.*)", line (\d{1,9}),? in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(r"^<|/(site|dist)-packages/|/lib(64)?/python\d[\d.t]*/")
_OURS = re.compile(r"/(launcher/worker(/\w+)?|plugins/(torch|jax))/\w+\.py$")


def is_library(file: str) -> bool:
    return bool(_LIBRARY.search(file))


def described(places: Iterable[tuple[str, int, str]]) -> tuple[Frame, ...]:
    """From the file, line and function of each frame. Our own are left out."""
    return tuple(
        Frame(file, line, function, user=not is_library(file))
        for file, line, function in places
        if not _OURS.search(file)
    )


def frames(text: str) -> tuple[Frame, ...]:
    return described((file, int(line), function) for file, line, function in _FRAME.findall(text))


def dumped_stack(text: str, crashed: bool) -> tuple[Frame, ...]:
    """From faulthandler's last dump: the thread that crashed, or else the main one."""
    if crashed:
        if "Fatal Python error" not in text:
            return ()
        text = text.rpartition("Fatal Python error")[2]
    threads = re.split(r"^(?=(?:Current thread|Thread) 0x|Stack \()", text, flags=re.MULTILINE)[1:]
    current = [thread for thread in threads if crashed and thread.startswith("Current")]
    for thread in (*current, *threads[-1:]):  # the main thread is listed last
        if found := frames(thread.partition("\n\n")[0]):
            return found[::-1]
    return ()


def last_traceback(text: str) -> Error | None:
    """The traceback that `text` ends with, for a Python that we could not observe."""
    start = text.rfind("Traceback (most recent call last):")
    body = re.sub(r"(?m)^\[rank\d+\]: ?", "", text[start:]) if start >= 0 else ""
    last = re.search(r"^([A-Za-z_][\w.]*)(?:: (.*))?$", body.partition("\n")[2], re.MULTILINE)
    if not last or body.partition("\n")[2][last.end() :].count("\n") > 5:
        return None
    return Error(last[1].rpartition(".")[2], last[2] or "", frames(body), body)


def _first_cause(text: str) -> Error | None:
    """The innermost error in a traceback that was passed on as text."""
    text = text.rstrip('"\n').partition("\n\nThe above exception was the direct cause")[0]
    return last_traceback(text)


def with_origin(error: Error) -> Error:
    """A DataLoader or a pool raises its worker's error again, with the traceback as text."""
    for text in (error.message, *error.causes):
        inner = _first_cause(text)
        if not inner or not any(frame.user for frame in inner.frames):
            continue
        whole = error.frames + inner.frames
        if inner.type == error.type:
            return dataclasses.replace(
                error, message=f"{inner.message} (in a worker)", frames=whole
            )
        return dataclasses.replace(error, origin=f"{inner.type}: {inner.message}", frames=whole)
    return error


def relayed_from(error: Error) -> set[int]:
    """The ranks whose errors this one passes on, as a distributed checkpoint does on every rank."""
    heading = r"Traceback \(most recent call last\): \(RANK (\d{1,9})\)"
    return set(map(int, re.findall(heading, error.message)))
