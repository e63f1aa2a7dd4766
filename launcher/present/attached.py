"""Show a run that this process has started, in a thread of its own, because a console may block."""

import threading
from collections.abc import Callable

from launcher.client.started import StartedRun
from launcher.errors import NO_MORE_PROCESSES, LaunchError
from launcher.present.console import Console
from launcher.present.follow import Follower
from launcher.present.transfer import Bar


class Attached:
    def __init__(
        self,
        run: StartedRun,
        console: Console,
        prefixes: Callable[[int, int], str] | None = None,
        label: str = "",
    ) -> None:
        """A `label` tells its lines from those of other runs on the same console."""
        node, job = run.node.node if run.node else None, run.job
        self.follower = Follower(
            run.feed, console, job.config.logs, node, prefixes=prefixes, terminal=job.terminal
        )
        self.follower.offset, self.follower.label = run.offset, label
        self.follower.of_roles = {name: role.logs for name, role in job.config.roles.items()}
        run.say = self.follower.messages.append
        self.run, self.bar = run, Bar(console, label)
        self.over = threading.Event()
        self.thread = threading.Thread(target=self._print, daemon=True)
        try:
            self.thread.start()
        except RuntimeError:
            run.kill()
            raise LaunchError(f"{NO_MORE_PROCESSES}.") from None

    def _print(self) -> None:
        follower, pause = self.follower, 0.01
        while not self.over.is_set():
            pause = 0.01 if follower.step() else min(pause * 1.2, 0.2)
            self.bar.show(self.run.progress)
            if not follower.behind:
                self.over.wait(pause + len(follower.tails) / 5000)
        self.bar.show(None)
        follower.step(final=True)

    def finish(self) -> None:
        """Once the run has ended, wait until the console has shown all."""
        self.over.set()
        self.thread.join()
