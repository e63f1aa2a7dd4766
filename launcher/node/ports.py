"""Hold free ports for servers that ranks will start.

A socket that is bound with SO_REUSEADDR and does not listen keeps the kernel from giving its port
to anyone who asks for a free one, yet lets a server that names the port listen on it.
"""

import contextlib
import os
import random
import socket

from launcher.errors import LaunchError

_NEVER_HANDED_OUT = range(20000, 29000)  # nor torchrun's, nor Kubernetes' node ports
_held: list[socket.socket] = []  # for as long as the agent lives


def _hold(port: int) -> socket.socket:
    sock = socket.socket()
    try:
        sock.bind(("", port))  # the option comes afterwards, or we could share another job's port
    except (OSError, OverflowError):
        sock.close()
        raise
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return sock


def reserve(count: int) -> tuple[int, ...]:
    """Consecutive ports, unless a port server hands them out."""
    if count == 0:
        return ()
    if os.environ.get("PORTSERVER_ADDRESS"):
        import portpicker

        return tuple(portpicker.pick_unused_port() for _ in range(count))
    for _ in range(200):
        with contextlib.suppress(OSError, OverflowError), contextlib.ExitStack() as stack:
            block = [stack.enter_context(_hold(0))]
            first = block[0].getsockname()[1]
            block += [stack.enter_context(_hold(first + step)) for step in range(1, count)]
            stack.pop_all()
            _held.extend(block)
            return tuple(range(first, first + count))
    raise LaunchError(f"{socket.gethostname()} has no {count} free ports in a row. Free some.")


def choose(count: int) -> tuple[int, ...]:
    """For programs that may not set SO_REUSEADDR, and so could not use a port that is held.

    These are below the range from which the kernel hands out ports, so they stay free while their
    server is down. A socket that is named after each keeps other jobs from choosing it.
    """
    found: list[int] = []
    for port in random.SystemRandom().sample(_NEVER_HANDED_OUT, min(count * 100, 5000)):
        if len(found) == count:
            break
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            claim = stack.enter_context(socket.socket(socket.AF_UNIX))
            claim.bind(f"\0launch-port-{port}")
            _hold(port).close()
            stack.pop_all()
            _held.append(claim)
            found.append(port)
    if len(found) < count:
        raise LaunchError(f"{socket.gethostname()} has no {count} free ports. Free some.")
    return tuple(found)
