"""All that a `Run` uses of the world outside its directory: the clock, and commands to nodes."""

import atexit
import time
from collections.abc import Iterable

from launcher.model.job import Route
from launcher.transport import command, link
from launcher.transport.command import CommandLink
from launcher.transport.link import Link

_in_use: set["Carriers"] = set()


class Carriers:
    """The simulation has its own."""

    commands: tuple[CommandLink, ...] = ()

    def now(self) -> float:
        return time.monotonic()

    def connect(self, route: Route) -> Link:
        """Raises OSError."""
        self.commands += (CommandLink(route),)
        _in_use.add(self)
        return self.commands[-1]

    def wait(self, links: Iterable[Link], timeout: float) -> None:
        link.wait(links, timeout)
        if closed := [each for each in self.commands if each.closed_at is not None]:
            still_open = [each for each in self.commands if each.closed_at is None]
            self.commands = (*still_open, *command.end_all(closed, wait=False))

    def close(self) -> None:
        """Leave no ssh or kubectl behind."""
        for each in self.commands:
            each.close()
        command.end_all(self.commands, wait=True)
        self.commands = ()
        _in_use.discard(self)


@atexit.register
def hang_up() -> None:
    for carriers in list(_in_use):
        carriers.close()
