"""Start an agent process. It imports next to nothing, so that `launch` can do this first and read
its config while the agent loads."""

import os
import resource
import signal
import socket
import subprocess
import sys

from launcher.errors import NO_MORE_PROCESSES, LaunchError
from launcher.model.program import AGENT_COMMAND
from launcher.worker.debug import swallow
from launcher.worker.kernel import memory_file

CRASHED = 70
SIGNALS = frozenset(
    signal.Signals[f"SIG{name}"] for name in ["TERM", "INT", "HUP", "QUIT", "USR1", "USR2"]
)


def raise_descriptor_limit() -> tuple[int, int]:
    """Returns the old limits, which are the ones that ranks should get."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with swallow(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 20)), hard))
    return soft, hard


def start_shielded(command: list[str], **options: object) -> "subprocess.Popen[bytes]":
    """In its own session, with signals blocked until it has handlers for them."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        return subprocess.Popen(command, start_new_session=True, **options)  # type: ignore
    except BlockingIOError:
        raise LaunchError(f"{NO_MORE_PROCESSES}.") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def news_sockets() -> tuple[socket.socket, socket.socket]:
    kind = socket.SOCK_SEQPACKET if sys.platform == "linux" else socket.SOCK_DGRAM
    return socket.socketpair(socket.AF_UNIX, kind)


class AgentProcess:
    """An agent that waits for its job, and exits if `requests` is closed without one."""

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    """As they were before this process raised its own."""

    def __init__(self, stdin: int | None = None) -> None:
        reader, writer = os.pipe()
        self.news, theirs = news_sockets()
        self.requests = os.fdopen(writer, "wb")
        self.lease = memory_file("launch-lease")
        with theirs:
            fds = [reader, theirs.fileno(), self.lease]
            command = [*AGENT_COMMAND, "--agent", *map(str, fds)]
            self.popen = start_shielded(command, stdin=stdin, pass_fds=fds)
        os.close(reader)

    def dismiss(self) -> None:
        self.popen.kill()
        self.popen.wait()
        self.requests.close()
        self.news.close()
        os.close(self.lease)
