"""The job's events: who hears each, and who writes it down."""

import dataclasses

from launcher.control.cluster.members import Member, Members
from launcher.control.effects import Effects, TellPlugins
from launcher.model.events import Event, FindingWithdrawn, Found, Notice
from launcher.model.messages import KeepFiles, Record

_TELL_EVERYONE_UP_TO = 64


class Journal:
    def __init__(self, members: Members, effects: Effects) -> None:
        self.members, self.effects = members, effects
        self.run_id = ""
        self.is_open = False
        """Until it is, events are dropped: the node that would tell them speaks for nobody yet."""
        self.time = 0.0
        self.writers: dict[str, Member] = {}
        """By run directory, the one node that writes its job-wide files."""
        self.noticed: set[str] = set()
        self.findings: set[tuple[str, str]] = set()
        """The gang and the kind of each that has been told, in any attempt."""

    def open(self, run_id: str) -> None:
        self.is_open, self.run_id = True, run_id
        for member in self.members:
            self.joined(member)

    def joined(self, member: Member) -> None:
        if self.is_open and member.hello.directory not in self.writers:
            self.writers[member.hello.directory] = member
            self.effects.send(member.connection, KeepFiles())

    def left(self, member: Member) -> None:
        directory = member.hello.directory
        if self.writers.get(directory) is member:
            del self.writers[directory]
            for other in self.members:
                if other.hello.directory == directory:
                    return self.joined(other)

    def tell(self, event: Event, about: Member | None = None) -> None:
        """In a large job, what is `about` one node goes only to its directory and to ours."""
        if not self.is_open:
            return
        event = dataclasses.replace(event, time=self.time, run_id=self.run_id)
        if about and len(self.members) > _TELL_EVERYONE_UP_TO:
            hearers = {self.members.own, self.writers.get(about.hello.directory, self.members.own)}
            connections = sorted(member.connection for member in hearers)
        else:
            connections = list(self.members.by_connection)
        self.effects.send_all(connections, Record(event))
        self.effects.append(TellPlugins(event))

    def forget_what_was_said(self) -> None:
        self.noticed.clear()
        self.findings.clear()

    def notice(self, text: str, about: Member | None = None) -> bool:
        """Say it once, however many ranks, nodes and attempts have the same to say."""
        if text in self.noticed:
            return False
        self.noticed.add(text)
        self.tell(Notice(message=text, host=about.host if about else None), about)
        return True


class GangJournal:
    """The job's journal, for events that are about one gang."""

    def __init__(self, journal: Journal, gang: str) -> None:
        self.journal, self.gang = journal, gang

    @property
    def time(self) -> float:
        return self.journal.time

    def tell(self, event: Event) -> None:
        if self.gang:
            message = event.message and f"{self.gang}: {event.message}"
            event = dataclasses.replace(event, gang=self.gang, message=message)
        self.journal.tell(event)

    def has_found(self, kind: str) -> bool:
        return (self.gang, kind) in self.journal.findings

    def found(self, event: Found) -> None:
        self.journal.findings.add((self.gang, event.finding.kind))
        self.tell(event)

    def withdraw(self, event: FindingWithdrawn) -> None:
        self.journal.findings.discard((self.gang, event.finding.kind))
        self.tell(event)
