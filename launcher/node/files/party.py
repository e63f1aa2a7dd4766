"""The coordinator's connections to the disks of a job, and what it knows each to hold."""

import contextlib
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from launcher.files.stream import Refusal, Stream, reason
from launcher.model import file_protocol as f
from launcher.model.files import FilePeer, Holdings, Round

T = TypeVar("T")
_MOST_AT_ONCE = 32
_BETWEEN_TRIES = 3


class Dismissed(Exception):
    """The work that this party was made for is no longer wanted."""


@dataclass(eq=False)
class Contact:
    peer: FilePeer
    is_keeper: bool = False
    is_only_read: bool = False
    """It is the keeper of an earlier start."""
    is_in_doubt: bool = False
    """What it holds has to be asked again."""
    stream: Stream | None = None
    disk: str = ""
    machine: str = ""
    """Empty for a keeper that does not know where it runs."""
    copies: set[str] = field(default_factory=set)
    round: str = ""
    """The latest that it is known to have."""
    trouble: str = ""
    retry_at: float = -math.inf

    @property
    def is_active(self) -> bool:
        return self.peer.rank is not None


class Trouble(Exception):
    def __init__(self, contact: Contact, error: Exception) -> None:
        super().__init__(f"{contact.peer.host}: {reason(error)}")
        self.contact, self.error = contact, error
        self.is_refusal = isinstance(error, Refusal)
        self.is_passing = isinstance(error, Refusal) and error.is_passing

    def about(self, contact: Contact) -> "Trouble":
        """For a node that has passed on another's refusal."""
        return Trouble(contact, self.error)


class Party:
    def __init__(
        self, contacts: Sequence[Contact], turn: f.Turn, dial: Callable[[FilePeer], Stream]
    ) -> None:
        self.contacts, self.turn, self.dial = list(contacts), turn, dial
        self.threads = ThreadPoolExecutor(_MOST_AT_ONCE, "files")
        self.is_dismissed = threading.Event()

    def dismiss(self) -> None:
        """From any thread."""
        self.is_dismissed.set()
        for contact in self.contacts:
            if stream := contact.stream:
                stream.interrupt()

    def close(self) -> None:
        self.threads.shutdown(wait=False)
        for contact in self.contacts:
            self._hang_up(contact)

    def pause(self, seconds: float) -> None:
        if self.is_dismissed.wait(seconds):
            raise Dismissed

    @property
    def active(self) -> list[Contact]:
        return [contact for contact in self.contacts if contact.is_active]

    def one_for_each_disk(self, contacts: Iterable[Contact]) -> list[Contact]:
        first: dict[str, Contact] = {}
        for contact in sorted(contacts, key=lambda each: not each.is_active):
            if contact.stream:
                first.setdefault(contact.disk, contact)
        return list(first.values())

    def holders(self) -> dict[str, list[str]]:
        """The disks that have a copy of each id."""
        found = defaultdict(list)
        for contact in self.one_for_each_disk(self.contacts):
            for id in contact.copies:
                found[id].append(contact.disk)
        return found

    def ask(self, contact: Contact, request: f.FileMessage, kind: type[T]) -> T:
        """Raises Trouble or Dismissed."""
        self.pause(0)
        began = time.monotonic()
        try:
            contact.stream = contact.stream or self.dial(contact.peer)
            return contact.stream.ask(request, kind)
        except (OSError, Refusal) as error:
            self.pause(0)
            contact.trouble = reason(error)
            if isinstance(error, OSError):
                self._hang_up(contact)
                # One that takes long to fail must not take up most of our time.
                contact.retry_at = time.monotonic() + _BETWEEN_TRIES
                contact.retry_at += 10 * min(time.monotonic() - began, 6)
            raise Trouble(contact, error) from None

    def each(self, contacts: Sequence[Contact], work: Callable[[Contact], T]) -> list[T]:
        """All at once. It raises the first error only when all have ended."""
        futures = [self.threads.submit(work, contact) for contact in contacts]
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise errors[0]
        return [future.result() for future in futures]

    def take_stock(self, contacts: Sequence[Contact]) -> dict[Contact, Holdings]:
        """Raises Trouble only for a node that has ranks. Any other is left out."""

        def tell(contact: Contact) -> Holdings | None:
            try:
                held = self.ask(contact, f.Tell(self.turn), Holdings)
            except Trouble:
                if contact.is_active:
                    raise
                self._hang_up(contact)
                return None
            contact.disk, contact.copies, contact.is_in_doubt = held.disk, set(held.copies), False
            contact.machine = held.host if contact.is_keeper else contact.peer.host
            contact.round = max(held.rounds, key=lambda r: r.order, default=Round()).id
            return held

        told = zip(contacts, self.each(contacts, tell), strict=True)
        return {contact: held for contact, held in told if held}

    def leave_out(self, contacts: Sequence[Contact]) -> None:
        self.contacts = [each for each in self.contacts if each not in contacts]
        for contact in contacts:
            self._hang_up(contact)

    def _hang_up(self, contact: Contact) -> None:
        stream, contact.stream = contact.stream, None
        with contextlib.suppress(OSError):
            if stream:
                stream.close()
