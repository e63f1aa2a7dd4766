"""Runs inside ranks: finds out whether a torch that we have never tested can use our store.

The trial is this file, run as a process of its own. torch's client keeps the GIL during some calls,
so one that misunderstood the server could otherwise hang the rank for good.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_PATIENCE = 30
"""In seconds, from when torch has been imported."""
_FAILED = 3
_WORKS = "works"
_THIS_FILE = __file__  # before that is hidden from coverage.py


@functools.cache
def failure(host: str, port: int) -> str | None:
    """What went wrong, if a trial proves that the two do not work together.

    Every rank tries for itself, and all must go to the same store. So the first answer counts.
    """
    try:
        answer = _first_answer(host, port, _own_answer(host, port) or _WORKS)
    except OSError:  # torch is about to say that the store cannot be reached
        return None
    return None if answer == _WORKS else answer


def _own_answer(host: str, port: int) -> str | None:
    import signal
    import subprocess

    if os.path.exists(passed := _mark_of_success()):
        return None
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    environ.pop("LAUNCH_BOOT", None)
    words = [sys.executable, _THIS_FILE, host, str(port)]
    try:
        done = subprocess.run(words, env=environ, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError:
        return None
    if done.returncode == 0:
        with contextlib.suppress(OSError):
            os.makedirs(passed)
    if done.returncode not in (_FAILED, -signal.SIGALRM):
        return None
    said = done.stdout.decode(errors="replace").splitlines()
    return said[-1] if done.returncode == _FAILED else "a trial of it got no answer"


def _mark_of_success() -> str:
    """A path that is particular to this build of torch."""
    version = sys.modules["torch"].version
    build = f"{sys.modules['torch'].__version__}-{getattr(version, 'git_version', '')}"
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(cache, "launch", f"store-works-with-torch-{build}")


def _first_answer(host: str, port: int, own: str) -> str:
    """By `compare_set`, without torch's client. See launcher/store/protocol.py."""
    import socket
    import struct

    validate, compare_set = struct.pack("=BI", 0, 0x3C85F7CE), b"\2"
    fields = b"/launch/trial", b"", own.encode()
    query = b"".join(struct.pack("=Q", len(each)) + each for each in fields)
    with socket.create_connection((host, port), _PATIENCE) as link, link.makefile("rb") as reply:
        link.sendall(validate + compare_set + query)
        return reply.read(int.from_bytes(reply.read(8), sys.byteorder)).decode()


def _queries(key: str) -> Iterator[tuple[str, tuple[Any, ...], object]]:
    """Each method of the store, its arguments, and the right answer."""
    one, two = f"{key}/1", f"{key}/2"
    yield "set", (one, "a"), None
    yield "append", (one, "b"), None
    yield "get", (one,), b"ab"
    yield "compare_set", (one, "x", "y"), b"ab"
    yield "compare_set", (one, "ab", "c"), b"c"
    yield "check", ([one, two],), False
    yield "add", (two, 5), 5
    yield "wait", ([one, two],), None
    yield "multi_set", ([one, two], ["d", "e"]), None
    yield "multi_get", ([one, two],), [b"d", b"e"]
    yield "delete_key", (one,), True
    yield "delete_key", (two,), True
    yield "queue_push", (one, "f"), None
    yield "queue_len", (one,), 1
    yield "queue_pop", (one,), b"f"
    yield "barrier", (two, 1), None


def _try(host: str, port: int) -> str | None:
    import datetime
    import signal

    distributed = __import__("torch.distributed").distributed
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_PATIENCE)
    name = "connecting"
    try:
        store = distributed.TCPStore(host, port, timeout=datetime.timedelta(seconds=2 * _PATIENCE))
        key = f"launch/trial/{os.urandom(8).hex()}"
        for name, arguments, expected in _queries(key):
            if hasattr(store, name) and getattr(store, name)(*arguments) != expected:
                return f"in a trial, {name} gave a wrong answer"
        store.delete_key(f"{key}/2")  # which a barrier leaves
    except Exception as error:
        return f"in a trial, {name} raised {type(error).__name__}"
    return None


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    problem = _try(sys.argv[1], int(sys.argv[2]))
    print(f"\n{problem}", flush=True)
    os._exit(_FAILED if problem else 0)
