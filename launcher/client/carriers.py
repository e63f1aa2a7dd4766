"""All that a `Run` uses of the world outside its directory: the clock, and commands to nodes."""

import atexit
import time
from collections.abc import Iterable

from launcher.model.job import Route
from launcher.transport import command, link
from launcher.transport.command import CommandLink
from launcher.transport.link import Link

_commands: list[CommandLink] = []


class Carriers:
    """The simulation has its own."""

    def now(self) -> float:
        return time.monotonic()

    def connect(self, route: Route) -> Link:
        """Raises OSError."""
        _commands.append(CommandLink(route))
        return _commands[-1]

    def wait(self, links: Iterable[Link], timeout: float) -> None:
        link.wait(links, timeout)
        for each in [each for each in _commands if each.closed_at is not None]:
            if not command.end_all([each], wait=False) and each in _commands:
                _commands.remove(each)


@atexit.register
def hang_up() -> None:
    """Leave no ssh or kubectl behind."""
    for each in _commands:
        each.close()
    command.end_all(_commands, wait=True)
    _commands.clear()
