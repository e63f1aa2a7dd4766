"""The end of a log, in a file in memory that the agent, its guard and the console all hold.

Output reaches the spool first, and the disk from there. So a slow disk holds up neither the ranks
nor the console, and the guard can finish a log whose agent was killed. A byte has the same offset
in both. What is on the disk is freed from the spool, but for the last `KEPT` bytes.
"""

import os

KEPT = 1 << 20
_CHUNK = 1 << 20


def size(spool: int) -> int:
    return os.fstat(spool).st_size


def append(spool: int, data: bytes) -> None:
    with open(spool, "ab", closefd=False) as file:
        file.write(data)


def start(spool: int) -> int:
    """The offset of the first byte that it still has."""
    # On a descriptor of its own, because seeking would move the position at which the agent writes.
    with open(f"/proc/self/fd/{spool}", "rb", buffering=0) as own:
        try:
            return os.lseek(own.fileno(), 0, os.SEEK_DATA)
        except OSError:  # it is empty
            return 0


def read(spool: int, offset: int, most: int = _CHUNK) -> bytes | None:
    """None if those bytes have been freed."""
    data = os.pread(spool, most, offset)
    # Freed bytes read as zeros. They are checked for afterwards, as freeing may be under way.
    return None if b"\0" in data and start(spool) > offset else data
