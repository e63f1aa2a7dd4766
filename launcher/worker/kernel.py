"""What Linux offers and the standard library does not wrap, or not in every build: the Pythons of
conda and uv are built against a C library too old for `os.memfd_create` and `os.splice`."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import signal
import sys

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SPLICE_F_NONBLOCK = 2
_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl if sys.platform == "linux" else lambda *arguments: -1


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def adopt_orphans() -> None:
    """Descendants whose parent dies become our children, `setsid` or not."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descriptors() -> dict[str, str]:
    """What each open descriptor leads to."""
    found = {}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found[fd] = os.readlink(f"/proc/self/fd/{fd}")
    return found


def memory_file(name: str) -> int:
    """A descriptor for a file that has no path."""
    if hasattr(_libc, "memfd_create") and (fd := _libc.memfd_create(name.encode(), 1)) >= 0:
        return int(fd)
    folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else os.environ.get("TMPDIR", "/tmp")
    path = f"{folder}/{name}-{os.urandom(8).hex()}"
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return fd


def splice(pipe: int, file: int, most: int) -> int:
    """Move bytes so that they are in the pipe or in the file at every moment, even if we die."""
    if not hasattr(_libc, "splice"):
        raise OSError(errno.ENOSYS, "no splice")
    moved = int(_libc.splice(pipe, None, file, None, ctypes.c_size_t(most), _SPLICE_F_NONBLOCK))
    if moved < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return moved
