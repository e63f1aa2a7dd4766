"""The links to one rank's Python processes, sorted by the part that each process plays."""

from typing import Any

from launcher.node.inspect.links import Link

_MOST_DUPLICATES = 16


class RankLinks:
    """A link that has hung up still holds descriptors, for the log of calls that a verdict reads.
    It is kept only if a verdict may need it, so short commands of a wrapper do not pile up."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.place = rank, world_size
        self.own_pid: int | None = None
        """The process that the agent started for this rank."""
        self.main: Link | None = None
        """The process that takes part in the job, or else the first one that connected."""
        self.main_has_joined = False
        self.joined_as: int | None = None
        """The rank that `main` gave for itself, if it gave one."""
        self.main_had_company = False
        """Whether other commands have run beside `main`. The next one is then another of those,
        and not the wrapper's next step, so it does not replace `main` just by connecting."""
        self.spawned: dict[int, Link] = {}
        """Ranks of another group, as `mp.spawn` makes them, by their number in it."""
        self.duplicates: list[Link] = []
        """Those that joined the job as this rank while `main` was in it."""
        self.others: list[Link] = []

    def all(self) -> list[Link]:
        links = [*self.spawned.values(), *self.duplicates, *self.others]
        if self.main:
            links.insert(0, self.main)
        return links

    @property
    def own(self) -> Link | None:
        """The link to the process that the agent started, if that is a Python."""
        for link in self.all():
            if link.pid == self.own_pid:
                return link
        return None

    def add(self, link: Link) -> None:
        link.on_hang_up = self._drop_ended
        if self.main is None:
            self._make_main(link)
        elif self.main.pid == link.pid:  # it has reconnected, or called `exec`
            earlier, self.main = self.main, link
            earlier.close()
        elif self.main.open or self.main_had_company:
            self.others.append(link)
            self.main_had_company = True
        else:
            self._make_main(link)

    def hear(self, link: Link, message: dict[str, Any]) -> None:
        if message["type"] == "leaves" and link is self.main:
            self.main_has_joined = False
        elif message["type"] == "joins" and link is self.main:
            self.main_has_joined = True
        elif message["type"] == "joins":
            self._joins(link, message["rank"], message["size"], message["apart"])
        if message["type"] == "joins" and link is self.main:
            self.joined_as = message["rank"]

    def _joins(self, link: Link, rank: int | None, size: int | None, apart: bool) -> None:
        self.others = [each for each in self.others if each is not link]
        self.duplicates = [each for each in self.duplicates if each is not link]
        self.spawned = {number: each for number, each in self.spawned.items() if each is not link}
        is_in_our_place = rank is None or (rank, size) == self.place
        is_taken = bool(self.main and self.main.open and self.main_has_joined)
        if is_in_our_place and not is_taken:
            self._make_main(link)
            self.main_has_joined = True
        elif rank is None or (is_in_our_place and not apart):
            self.duplicates.append(link)
            if len(self.duplicates) > _MOST_DUPLICATES:
                self._set_aside(self.duplicates.pop(0))
        else:
            self._set_aside(self.spawned.get(rank))
            self.spawned[rank] = link
        self.main_had_company = bool(self.others)

    def _make_main(self, link: Link) -> None:
        self._set_aside(self.main)
        self.main, self.main_has_joined = link, False
        self.main_had_company = bool(self.others)

    def _set_aside(self, link: Link | None) -> None:
        if link:
            self.others.append(link)
        self._drop_ended()

    def _drop_ended(self) -> None:
        """Close the other links that have hung up. That of the rank's own process stays, because
        it tells whether the rank raised."""
        latest_own = [link for link in self.others if link.pid == self.own_pid][-1:]
        ended = [link for link in self.others if not link.open and link not in latest_own]
        self.others = [link for link in self.others if link not in ended]
        for link in ended:
            link.close()
