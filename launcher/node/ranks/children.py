"""Start child processes, and collect every one that exits, adopted orphans included."""

import asyncio
import contextlib
import os
import resource
import signal
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence

import psutil

from launcher.worker.kernel import adopt_orphans, die_with_parent


class Children:
    def __init__(self, limits: tuple[int, int]) -> None:
        self.limits = limits
        self.watchers: dict[int, Callable[[int], None]] = {}
        self.unclaimed: dict[int, int] | None = None
        """Exits that nobody watches, kept while the template forks ranks whose ids we await."""
        self.abandoned: set[psutil.Process] = set()
        """Those that KILL has not ended. No later attempt waits for them."""
        adopt_orphans()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self.reap)

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
                if pid in self.watchers:
                    self.watchers.pop(pid)(code)
                elif self.unclaimed is not None:
                    self.unclaimed[pid] = code

    def watch(self, pid: int, on_exit: Callable[[int], None]) -> None:
        if self.unclaimed and pid in self.unclaimed:
            on_exit(self.unclaimed.pop(pid))
        else:
            self.watchers[pid] = on_exit

    def abandon(self, processes: Iterable[psutil.Process]) -> None:
        for process in processes:
            self.abandoned.add(process)
            self.watchers.pop(process.pid, None)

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
