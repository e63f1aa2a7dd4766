"""Read the stacks that Python prints: tracebacks, and faulthandler's dumps."""

import dataclasses
import re

from launcher.model.evidence import Error, Frame

_FRAME = re.compile(r'^(?:\[rank\d+\]: )? +File "(.*)", line (\d{1,9}),? in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(r"^<|/(site|dist)-packages/|/lib(64)?/python\d[\d.t]*/")
_OURS = re.compile(r"/(launcher/worker(/\w+)?|plugins/(torch|jax))/\w+\.py$")


def frames(text: str) -> tuple[Frame, ...]:
    return tuple(
        Frame(file, int(line), function, user=not _LIBRARY.search(file))
        for file, line, function in _FRAME.findall(text)
        if not _OURS.search(file)
    )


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


def with_origin(error: Error) -> Error:
    """A DataLoader or a pool raises its worker's error again, with the traceback as text."""
    for text in (error.message, *error.causes[:1]):
        inner = last_traceback(text.rstrip('"\n'))
        if inner and any(frame.user for frame in inner.frames):
            return dataclasses.replace(
                error, message=f"{inner.message} (in a worker)", frames=error.frames + inner.frames
            )
    return error
