"""What every carrier gives a client."""

import select
from collections.abc import Iterable
from dataclasses import dataclass

from launcher.model.protocol import FromNode, ToNode


@dataclass(frozen=True)
class HungUp:
    """The link has broken. That says nothing about the node."""

    complaint: str
    is_orderly: bool = False
    """Its command has exited with 0."""


class Link:
    """No method of it waits for the node."""

    is_busy_sending = False
    """What it was last given has not all gone yet."""

    def send(self, message: ToNode) -> None:
        """It may never arrive. Those that do arrive keep their order."""
        raise NotImplementedError

    def receive(self) -> Iterable[FromNode | HungUp]:
        """What has come since the last call. Nothing follows a `HungUp`."""
        raise NotImplementedError

    def descriptors(self) -> Iterable[tuple[int, int]]:
        """What `wait` should watch, with the flags for `select.poll`."""
        return ()

    def close(self) -> None:
        """It may be called again."""


def wait(links: Iterable[Link], timeout: float) -> None:
    """Until one of them may have something to do."""
    poller = select.poll()
    for link in links:
        for descriptor, flags in link.descriptors():
            poller.register(descriptor, flags)
    poller.poll(timeout * 1000)
