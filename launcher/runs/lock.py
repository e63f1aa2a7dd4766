"""A lock that processes of one machine take for a moment, to change a run directory in turn."""

import contextlib
import errno
import fcntl
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(folder: Path, patience: float = float("inf")) -> Iterator[None]:
    """Raises TimeoutError, which names the process that has the lock. Where the folder is missing
    or has no locks, it goes on without one."""
    # Ctrl-Z waits until the lock has been let go, so that a suspended client holds up no other.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
    descriptor = None
    try:
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        if descriptor is not None:
            _take(descriptor, folder, time.monotonic() + patience)
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _take(descriptor: int, folder: Path, deadline: float) -> None:
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.pwrite(descriptor, b"%10d" % os.getpid(), 0)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                pid = os.pread(descriptor, 10, 0).decode(errors="replace").strip()
                problem = f"process {pid} is writing there, and seems to be suspended"
                raise TimeoutError(errno.EBUSY, f"{problem}; continue or end it") from None
            time.sleep(0.005)
        except OSError:
            return
