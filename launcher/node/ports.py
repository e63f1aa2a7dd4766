"""Hold free ports for servers that ranks will start.

A socket that is bound with SO_REUSEADDR and does not listen keeps the kernel from giving its port
to anyone who asks for a free one, yet lets a server that names the port listen on it.
"""

import contextlib
import os
import socket

from launcher.errors import LaunchError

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
