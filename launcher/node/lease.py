"""How a guard knows to end the ranks of an agent that is frozen.

The other nodes start the next attempt when a silent node *must* have ended its ranks. An agent
that is stopped or swapped out cannot do that. So it keeps telling its guard for how much longer the
ranks may run, in a few bytes of memory that the two share.
"""

import math
import os
import struct
import time
from collections.abc import Callable

_TERMS = struct.Struct("dd")
_BETWEEN_LOOKS = 0.1


def renew(lease: int, seconds: float) -> None:
    """`seconds` is infinite while no other node could take this one's place."""
    os.pwrite(lease, _TERMS.pack(time.monotonic(), seconds), 0)


def watch(lease: int, is_over: Callable[[], bool], on_expiry: Callable[[], None]) -> None:
    terms, left, looked_at = b"", math.inf, time.monotonic()
    while not is_over():
        time.sleep(_BETWEEN_LOOKS)
        now, latest = time.monotonic(), os.pread(lease, _TERMS.size, 0)
        if latest != terms:
            terms, left = latest, _TERMS.unpack(latest)[1]
        # Time for which we were suspended ourselves, as with the whole job, does not count.
        left -= min(now - looked_at, 10 * _BETWEEN_LOOKS)
        looked_at = now
        if left <= 0:
            on_expiry()
            left = math.inf
