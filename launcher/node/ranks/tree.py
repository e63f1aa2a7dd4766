"""Find and signal the processes below us."""

import contextlib
import fcntl
import os
import resource
import signal
import socket
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import psutil

from launcher import command
from launcher.errors import LaunchError

SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash")


def check_room(ranks: int) -> None:
    """Whether we could look after that many ranks here."""
    needed, limit = 10 * ranks + 64, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= limit < needed:
        raise LaunchError(
            f"{ranks} ranks need {needed} open files, and the hard limit is {limit}. Raise it "
            "(`ulimit -Hn`), or start fewer."
        )
    if os.path.islink("/proc/self") and os.readlink("/proc/self") != str(os.getpid()):
        raise LaunchError(
            "/proc belongs to another PID namespace, so ranks could not be found or ended. Mount "
            "a new one (`unshare --mount-proc`)."
        )


def descendants(spare: Collection[int] = ()) -> list[psutil.Process]:
    """Those that belong to the job. Ranks have sessions of their own, so whatever is in ours was
    started by a plugin or by the user's shell."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            ours = process.pid in spare or os.getsid(process.pid) == os.getsid(0)
            # A zombie with threads is a live process whose main thread has exited.
            if not ours and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
                found.append(process)
    return found


def family(
    processes: Sequence[psutil.Process], marks: Mapping[str, str], sessions: Collection[int]
) -> list[psutil.Process]:
    """Those that descend from a child of ours which has these variables, since an orphan keeps
    them. A program that sets its title wipes them out, and is then known by its session."""
    children: dict[int, list[psutil.Process]] = {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            children.setdefault(process.ppid(), []).append(process)
    found = [each for each in children.get(os.getpid(), ()) if _has(each, marks, sessions)]
    for process in found:  # which grows meanwhile
        found += children.get(process.pid, ())
    return found


def _has(process: psutil.Process, marks: Mapping[str, str], sessions: Collection[int]) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        if marks.keys() <= (variables := process.environ()).keys():
            return marks.items() <= variables.items()
    with contextlib.suppress(OSError):
        return os.getsid(process.pid) in sessions
    return False


def send(processes: Iterable[psutil.Process], number: int) -> None:
    """psutil checks that each id still belongs to the same process."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def tie_to_our_life(group: int) -> list[socket.socket]:
    """Have the kernel kill a process group when these sockets close, as they do if we are killed.

    Each of the two is set to send the group KILL when its peer hangs up.
    """
    pair = socket.socketpair()
    with contextlib.suppress(OSError, AttributeError):
        for end in pair:
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return list(pair)


def behind_shells(process: psutil.Process) -> list[psutil.Process]:
    """A process and, if it is a shell, what it runs: a shell does not pass signals on."""
    try:
        children = process.children() if os.path.basename(process.exe()) in SHELLS else []
    except psutil.Error:
        children = []
    return [process, *(each for child in children for each in behind_shells(child))]


def is_python(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return command.is_python(process.exe())
    return False


def is_stopped(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def catches(process: psutil.Process, number: int) -> bool:
    return _in_signal_set(process, "SigCgt:", number)


def blocks(process: psutil.Process, number: int) -> bool:
    """Whether its main thread does."""
    return _in_signal_set(process, "SigBlk:", number)


def has_been_sent(process: psutil.Process, number: int) -> bool:
    """And has not handled it. KILL stays so until the process has been collected."""
    return _in_signal_set(process, "ShdPnd:", number)


def _in_signal_set(process: psutil.Process, name: str, number: int) -> bool:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text(errors="replace").splitlines():
            if line.startswith(name):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False


def wake_and_send(processes: Collection[psutil.Process], number: int) -> None:
    send(processes, number)
    send(filter(is_stopped, processes), signal.SIGCONT)
