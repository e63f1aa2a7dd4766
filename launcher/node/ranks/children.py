"""Start child processes, and collect those that exit, adopted orphans included.

Plugins start processes in the agent too, and an exit status can be collected only once. If we took
theirs, `subprocess` would report a failed command as a success. So we never wait for "any child".
"""

import asyncio
import contextlib
import gc
import os
import resource
import signal
import subprocess
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from launcher.worker.kernel import adopt_orphans, die_with_parent

_PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT
_OF_THIS_THREAD = 0x20000000  # __WNOTHREAD, which `os` lacks


class Children:
    """For the main thread only: it is the one to which the kernel hands orphans."""

    def __init__(self, limits: tuple[int, int]) -> None:
        self.limits = limits
        self.watchers: dict[int, Callable[[int], None]] = {}
        self.last_looks: dict[int, Callable[[], None]] = {}
        self.unclaimed: dict[int, int] = {}
        """Exits that nobody watches, kept while a template forks ranks whose ids we await."""
        self.forks = 0
        self.abandoned: set[psutil.Process] = set()
        """Those that KILL has not ended. No later attempt waits for them."""
        self.of_plugins: weakref.WeakValueDictionary[int, subprocess.Popen[Any]]
        self.of_plugins = weakref.WeakValueDictionary()
        adopt_orphans()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self.reap)

    def reap(self) -> None:
        """Collect every child that has exited, except those that a plugin started."""
        pid = _peek(os.P_ALL, 0)
        while pid and self._collect(pid):
            pid = _peek(os.P_ALL, 0)
        if pid is None:
            return
        # The kernel shows a plugin's child first until the plugin collects it. Only meanwhile do
        # we ask about each child in turn.
        for pid in _children_of_the_main_thread():
            if _peek(os.P_PID, pid):
                self._collect(pid)

    def _collect(self, pid: int) -> bool:
        """Collect a child that has exited, unless it is a plugin's. Returns whether we did."""
        if pid in self.last_looks:
            self.last_looks.pop(pid)()
        try:
            if pid not in self.watchers and self._is_a_plugins(pid):
                return False
            # The flag makes this fail for whatever a plugin has started from a thread of its own.
            _, status = os.waitpid(pid, os.WNOHANG | _OF_THIS_THREAD)
        except (ChildProcessError, ProcessLookupError):
            return False
        code = os.waitstatus_to_exitcode(status)
        if pid in self.watchers:
            self.watchers.pop(pid)(code)
        elif self.forks:
            self.unclaimed[pid] = code
        return True

    def _is_a_plugins(self, pid: int) -> bool:
        """Whether a child that nobody watches is a plugin's, rather than an orphan of a rank."""
        session = os.getsid(pid)
        if session == os.getsid(0):
            return True  # all that `spawn` starts is in other sessions, and cannot come back
        if session != pid:
            return False  # its session comes from a parent other than us
        # A thread that is still starting it has not given its Popen the id, and may end at any
        # moment, which would make the child ours to collect.
        if pid not in _children_of_the_main_thread():
            return True
        # A rank's daemon and a plugin's `start_new_session` look alike to the kernel. But only
        # the plugin has a Popen that still awaits the status.
        if pid not in self.of_plugins:
            for each in gc.get_referrers(subprocess.Popen, *subprocess.Popen.__subclasses__()):
                if isinstance(each, subprocess.Popen) and getattr(each, "pid", None) == pid:
                    self.of_plugins[pid] = each
        popen = self.of_plugins.get(pid)
        return popen is not None and popen.returncode is None

    @contextlib.contextmanager
    def expecting_forks(self) -> Iterator[None]:
        self.forks += 1
        try:
            yield
        finally:
            self.forks -= 1
            if not self.forks:
                self.unclaimed.clear()

    def watch(
        self,
        pid: int,
        on_exit: Callable[[int], None],
        last_look: Callable[[], None] | None = None,
    ) -> None:
        """Call `on_exit` with a child's exit code. `last_look` is called just before that, while
        /proc still shows the child, unless it has been collected already."""
        if pid in self.unclaimed:
            on_exit(self.unclaimed.pop(pid))
            return
        self.watchers[pid] = on_exit
        if last_look:
            self.last_looks[pid] = last_look

    def abandon(self, processes: Iterable[psutil.Process]) -> None:
        for process in processes:
            self.abandoned.add(process)
            self.watchers.pop(process.pid, None)
            self.last_looks.pop(process.pid, None)

    def spawn(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        output: tuple[int, int],
        cpus: Sequence[int] = (),
        keep: Sequence[int] = (),
        has_input: bool = True,
    ) -> int:
        def prepare() -> None:
            die_with_parent()  # in case the guard is killed together with us
            resource.setrlimit(resource.RLIMIT_NOFILE, self.limits)
            if cpus:
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(0, cpus)

        child = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=None if has_input else subprocess.DEVNULL,
            stdout=output[0],
            stderr=output[1],
            pass_fds=keep,
            start_new_session=True,
            preexec_fn=prepare,
        )
        child.returncode = 0  # or Popen would wait for it, and take its status from `reap`
        return child.pid


def listed_children(pid: int) -> list[int] | None:
    """The children of a process's main thread, or None if the kernel does not list them. psutil
    would read the entry of every process on the machine."""
    try:
        return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    except OSError:
        return None


def _children_of_the_main_thread() -> list[int]:
    """It may have those of other threads too."""
    listed = listed_children(os.getpid())
    if listed is None:
        return [child.pid for child in psutil.Process().children()]
    return listed


def _peek(kind: int, pid: int) -> int | None:
    """The id of a matching child that has exited, if there is one. It is not collected."""
    try:
        found = os.waitid(kind, pid, _PEEK)
    except ChildProcessError:
        return None
    return found.si_pid if found else None
