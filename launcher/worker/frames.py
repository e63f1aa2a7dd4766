"""Stacks and exceptions as JSON, and which of their frames are the user's own code."""

from __future__ import annotations

import os
import sys
import time
from types import FrameType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STDLIB = (
    os.path.dirname(os.__file__) + os.sep,
    *(entry + os.sep for entry in sys.path if entry.endswith("lib-dynload")),
)
OURS = [os.path.dirname(os.path.abspath(__file__)) + os.sep]


def _is_installed(path: str) -> bool:
    return f"{os.sep}site-packages{os.sep}" in path or f"{os.sep}dist-packages{os.sep}" in path


def is_standard(path: str) -> bool:
    """Whether a file is part of the standard library."""
    return path.startswith(_STDLIB) and not _is_installed(path)


def is_library(path: str) -> bool:
    return _is_installed(path) or path.startswith((*_STDLIB, "<frozen", "<string>", *OURS))


def module_files() -> list[str]:
    """Those of the modules that have been imported, which the script is not."""
    main = sys.modules.get("__main__")  # which multiprocessing gives a second name
    modules = [
        each for each in sys.modules.copy().values() if type(each) is type(sys) and each is not main
    ]
    files = (vars(module).get("__file__") for module in modules)
    return [file for file in files if isinstance(file, str)]


def hide_from_coverage(package: str) -> None:
    """Keep a package of ours out of the program's coverage report, wherever we are installed.
    coverage.py goes by a module's `__file__`, and leaves out one that is not a real path."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{package}.") and getattr(module, "__file__", None):
            module.__file__ = f"<frozen launch>/{os.path.basename(str(module.__file__))}"


def is_the_users(frame: FrameType) -> bool:
    """The program that was started is the user's, even if it is installed."""
    main, path = sys.modules.get("__main__"), frame.f_code.co_filename
    package = (getattr(main, "__package__", None) or "").partition(".")[0]
    if package and str(frame.f_globals.get("__name__")).partition(".")[0] == package:
        return True
    return path == getattr(main, "__file__", None) or not is_library(path)


def _describe(places: list[tuple[FrameType, int]]) -> list[dict[str, Any]]:
    described = []
    for frame, line in places[-100:]:
        path, function = frame.f_code.co_filename, frame.f_code.co_name
        if not path.startswith(tuple(OURS)):
            user = is_the_users(frame)
            described.append({"file": path, "line": line or 0, "function": function, "user": user})
    return described


def stack(frame: FrameType | None) -> list[dict[str, Any]]:
    """Outermost first."""
    places = []
    while frame is not None:
        places.append((frame, frame.f_lineno))
        frame = frame.f_back
    return _describe(places[::-1])


def error(exception: BaseException) -> dict[str, Any]:
    import traceback

    places = list(traceback.walk_tb(exception.__traceback__))
    callers = stack(places[0][0].f_back) if places else []
    causes: list[str] = []
    cause = exception.__cause__ or exception.__context__
    while cause is not None and len(causes) < 8:
        causes.append(f"{type(cause).__name__}: {message(cause)}")
        cause = cause.__cause__ or cause.__context__
    lines = traceback.format_exception(type(exception), exception, exception.__traceback__)
    found = callers + _describe(places) + _syntax_error_place(exception)
    origin = _origin(exception)
    if origin is not exception:
        found += _describe(list(traceback.walk_tb(origin.__traceback__)))
    return {
        "type": type(exception).__name__,
        "message": message(exception),
        "causes": causes,
        "origin": "" if origin is exception else f"{type(origin).__name__}: {message(origin)}",
        "frames": found,
        "traceback": "".join(lines)[-20_000:],
        "time": time.monotonic(),
        "python": sys.executable or "",
    }


def _origin(exception: BaseException) -> BaseException:
    """The innermost of the errors that this one was raised to pass on."""
    for _ in range(16):  # a chain can be a loop
        members = getattr(exception, "exceptions", None)  # of an ExceptionGroup
        inner = members[0] if isinstance(members, tuple) and members else exception.__cause__
        if inner is None and _replaces_its_context(exception):
            inner = exception.__context__
        is_error = isinstance(inner, Exception) and not isinstance(inner, StopIteration)
        if inner is None or not is_error or inner.__traceback__ is None:
            break
        exception = inner
    return exception


def _replaces_its_context(exception: BaseException) -> bool:
    """Whether it comes from a `raise` in the very `except` that caught its context."""
    import opcode

    context, trace = exception.__context__, exception.__traceback__
    if exception.__suppress_context__ or not (context and context.__traceback__ and trace):
        return False
    while trace.tb_next:
        trace = trace.tb_next
    instruction = opcode.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]]
    return instruction == "RAISE_VARARGS" and trace.tb_frame is context.__traceback__.tb_frame


def chain(exception: BaseException | None) -> list[dict[str, Any]]:
    """That error, the one that was being handled when it was raised, and so on."""
    found: list[Exception] = []
    while isinstance(exception, Exception) and len(found) < 8:
        found.append(exception)
        exception = exception.__context__
    # The end of the data is no error.
    return [error(each) for each in found if not isinstance(each, StopIteration)]


def message(exception: BaseException) -> str:
    try:
        text = str(exception)
        # An error that is passed on as text has its origin at the end.
        return text if len(text) <= 8000 else f"{text[:4000]}\n...\n{text[-4000:]}"
    except Exception:
        return "<its message cannot be printed>"


def _syntax_error_place(exception: BaseException) -> list[dict[str, Any]]:
    if not isinstance(exception, SyntaxError) or not exception.filename:
        return []
    place = {"file": exception.filename, "line": exception.lineno or 0, "function": "<module>"}
    return [{**place, "user": not is_library(exception.filename)}]
