"""epoll, or its interface on a system that has none."""

import select
import selectors

READ, WRITE = select.POLLIN, select.POLLOUT  # epoll's flags have the same values


class PortablePoller:
    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()

    def fileno(self) -> int:
        return self.selector.fileno()

    def register(self, fd: int, events: int) -> None:
        writing = selectors.EVENT_WRITE if events & WRITE else 0
        self.selector.register(fd, selectors.EVENT_READ | writing)

    def unregister(self, fd: int) -> None:
        self.selector.unregister(fd)

    def modify(self, fd: int, events: int) -> None:
        self.unregister(fd)
        self.register(fd, events)

    def poll(self, timeout: float, maxevents: int) -> list[tuple[int, int]]:
        ready = self.selector.select(timeout)
        return [
            (key.fd, WRITE if events & selectors.EVENT_WRITE else READ) for key, events in ready
        ]

    def close(self) -> None:
        self.selector.close()


def make_poller() -> "select.epoll | PortablePoller":
    return select.epoll() if hasattr(select, "epoll") else PortablePoller()
