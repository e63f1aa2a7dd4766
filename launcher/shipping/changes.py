"""What has changed in a job's code since it was sent, for nodes that are still there."""

import os
import stat

from launcher import interpreter
from launcher.errors import LaunchError
from launcher.model.shipment import NewFile, Shipment
from launcher.shipping import code

_MOST = 10_000_000


class NeedsANewJob(Exception):
    """Says why the nodes cannot be brought up to date."""


class Changes:
    def __init__(self, shipment: Shipment) -> None:
        """Make it before the code is packed."""
        self.shipment = shipment
        self.files, self.links = _members(shipment)
        self.stamps = interpreter.stamps(self.files.values())
        self.ever_changed: set[str] = set()

    def since_it_was_sent(self, now: Shipment) -> tuple[NewFile, ...]:
        """All of them each time, so that a node which has missed some ends up with the same."""
        files, links = _members(now)
        if (now.roots, links) != (self.shipment.roots, self.links):
            raise NeedsANewJob("the project's folders or links have changed")
        stamps = interpreter.stamps(files.values())
        self.ever_changed |= self.files.keys() - files.keys()
        self.ever_changed |= {
            n for n, file in files.items() if stamps[file] != self.stamps.get(file)
        }
        sizes = (stamps[files[name]] or [0, 0] for name in self.ever_changed & files.keys())
        if sum(stamp[1] for stamp in sizes) > _MOST:
            raise NeedsANewJob(f"over {_MOST // 10**6} MB of its files have changed")
        return tuple(_as_it_is(name, files.get(name)) for name in sorted(self.ever_changed))


def _members(shipment: Shipment) -> tuple[dict[str, str], dict[str, str]]:
    """Where each file is, and where each link leads, by their names in the archive."""
    selection = code.selection_of(shipment)
    files = {str(selection.spelt(path)): str(source) for path, source in selection.files.items()}
    return files, {str(path): target for path, target in selection.links.items()}


def _as_it_is(name: str, source: str | None) -> NewFile:
    if source is None:
        return NewFile(name, is_removed=True)
    try:
        with open(source, "rb") as file:
            mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
            return NewFile(name, file.read(), mode)
    except OSError as error:
        raise LaunchError(f"cannot read {source}: {error.strerror}.") from None
