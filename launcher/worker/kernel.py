"""What Linux offers and the standard library does not wrap, or not in every build: the Pythons of
conda and uv are built against a C library too old for `os.memfd_create` and `os.splice`."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import signal
import sys

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PR_SET_PTRACER = 0x59616D61
_SPLICE_F_NONBLOCK = 2
_MSG_NOSIGNAL = 0x4000
_READ_AND_WRITE, _MAP_SHARED = 3, 1
_PUNCH_HOLE_AND_KEEP_SIZE = 3
_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl if sys.platform == "linux" else lambda *arguments: -1


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def adopt_orphans() -> None:
    """Descendants whose parent dies become our children, `setsid` or not."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def let_read_our_stacks(pid: int) -> None:
    """Where Yama restricts ptrace to ancestors, allow it to that process and its children too."""
    _prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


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
        raise _last_error()
    return moved


def send_all(sock: int, data: bytes) -> None:
    """Write to a bare socket descriptor, with no SIGPIPE if the other end has closed."""
    while data:
        sent = _libc.send(sock, data, ctypes.c_size_t(len(data)), _MSG_NOSIGNAL)
        if sent >= 0:
            data = data[sent:]
        elif ctypes.get_errno() != errno.EINTR:
            raise _last_error()


def map_for_good(file: int, size: int) -> memoryview:
    """Share a file's memory. `mmap.mmap` would keep a descriptor, and later close that number."""
    mmap = _libc.mmap
    mmap.restype = ctypes.c_ssize_t
    offset = ctypes.c_long(0)
    address = mmap(None, ctypes.c_size_t(size), _READ_AND_WRITE, _MAP_SHARED, file, offset)
    if address == -1:
        raise _last_error()
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def release_space(file: int, length: int) -> None:
    """Free the disk space behind the start of a file, where its file system can."""
    _libc.fallocate(file, _PUNCH_HOLE_AND_KEEP_SIZE, ctypes.c_long(0), ctypes.c_long(length))


def move_up(fd: int) -> int:
    """Renumber a descriptor, away from the low numbers that a program's own files are given."""
    floor = min(os.sysconf("SC_OPEN_MAX"), 1024) - 16
    try:
        moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, floor)
    except OSError:  # every number up there is taken
        return fd
    os.close(fd)
    return moved


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
