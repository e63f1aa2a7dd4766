"""Which of a rank's Python processes speaks for it, and what the others are."""

from typing import Any

from launcher.node.inspect.links import Link

_MOST_DOUBLES = 16


class Speakers:
    def __init__(self, rank: int, world_size: int) -> None:
        self.place = rank, world_size
        self.main: Link | None = None
        """The process that takes part in the job, or else the first one that connected."""
        self.main_has_joined = False
        self.spawned: dict[int, Link] = {}
        """Ranks of another group, as `mp.spawn` makes them, by their number in it."""
        self.doubles: list[Link] = []
        """Those that joined the job as this rank while `main` was in it."""
        self.others: list[Link] = []

    def all(self) -> list[Link]:
        return [*filter(None, [self.main]), *self.spawned.values(), *self.doubles, *self.others]

    def of_process(self, pid: int | None) -> Link | None:
        return next((link for link in self.all() if link.pid == pid), None)

    def add(self, link: Link) -> None:
        if self.main and self.main.pid == link.pid:  # it has reconnected, or called `exec`
            self.main.close()
            self.main = link
        elif self.main is None or not (self.main.open or self.others):
            self._make_main(link)
        else:
            self.others.append(link)

    def hear(self, link: Link, message: dict[str, Any]) -> None:
        if message["type"] == "leaves" and link is self.main:
            self.main_has_joined = False
        elif message["type"] == "joins" and link is self.main:
            self.main_has_joined = True
        elif message["type"] == "joins":
            self._joins(link, message["rank"], message["size"], message["apart"])

    def _joins(self, link: Link, rank: int | None, size: int | None, apart: bool) -> None:
        self.others = [each for each in self.others if each is not link]
        self.doubles = [each for each in self.doubles if each is not link]
        self.spawned = {number: each for number, each in self.spawned.items() if each is not link}
        is_in_our_place = rank is None or (rank, size) == self.place
        is_taken = bool(self.main and self.main.open and self.main_has_joined)
        if is_in_our_place and not is_taken:
            self._make_main(link)
            self.main_has_joined = True
        elif rank is None or (is_in_our_place and not apart):
            self.doubles.append(link)
            if len(self.doubles) > _MOST_DOUBLES:
                self._retire(self.doubles.pop(0))
        else:
            self._retire(self.spawned.get(rank))
            self.spawned[rank] = link

    def _make_main(self, link: Link) -> None:
        self._retire(self.main)
        self.main, self.main_has_joined = link, False

    def _retire(self, link: Link | None) -> None:
        """Keep only links that are open, so that short-lived children do not pile up."""
        self.others += filter(None, [link])
        for each in self.others:
            if not each.open:
                each.close()
        self.others = [each for each in self.others if each.open]
