"""Follow the nodes of a job that share no disk with the client, and fetch what they write.

Nothing here ends a job or deletes anything. A link that breaks is opened again, for ever.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

from launcher.client.carriers import Carriers
from launcher.client.contact import Contact, Phase
from launcher.client.copies import Copies
from launcher.client.handout import Handout
from launcher.client.memory import Memory, NodeMemory, key_of
from launcher.client.requests import Requests
from launcher.client.state import NodeFacts, better, is_the_jobs, troubles
from launcher.client.waiting import Say
from launcher.diagnosis.render import hosts
from launcher.model import protocol as p
from launcher.model.events import AttemptStarted
from launcher.model.job import Route, Submission
from launcher.runs import account, fetched
from launcher.runs.redact import Redactor
from launcher.runs.start import Start
from launcher.transport.command import make_room_for
from launcher.transport.link import HungUp, Link

MOST_LOGINS_AT_ONCE = 8  # from ten on, an sshd that is a jump host refuses some
_FOR_A_LOGIN = 2
_BEFORE_ASKING_AGAIN = 1
_TIMES_TO_BE_SURE = 4


class Routed:
    def __init__(
        self,
        start: Start,
        submission: Submission,
        memory: Memory,
        requests: Requests,
        carriers: Carriers,
        say: Say,
    ) -> None:
        self.start, self.submission, self.memory = start, submission, memory
        self.requests, self.carriers, self.say = requests, carriers, say
        self.copies, self.redact = Copies(start), Redactor()
        self.contacts: dict[str, Contact] = {}
        self.handout: Handout | None = None
        """Only the client that starts the job has one."""
        self.later_routes: Sequence[Route] = ()
        self.is_cancelled = False
        self.says_who_is_missed = False
        """For a command that stays with the job."""
        self.attempts = 0

    @property
    def nodes(self) -> list[Contact]:
        return list(self.contacts.values())

    def links(self) -> list[Link]:
        return [node.link for node in self.nodes if node.link]

    def links_to_agents(self) -> list[Link]:
        return [node.link for node in self.nodes if node.link and node.phase is Phase.FOLLOWING]

    def step(self, is_being_started: bool, remember: Callable[[], None]) -> None:
        """`remember` stores the memory, and raises OSError if it cannot."""
        self._take_routes(self.later_routes or self.submission.routes())
        self._connect(is_being_started)
        for node in self.nodes:
            self._listen_to(node)
        if self.handout:
            self.handout.step(self.nodes, self.is_cancelled)
        try:
            self._write_events()
            self._let_ended_nodes_go(remember)
        except OSError as error:
            self.copies.waiting.clear()  # they come again, since no node's offset has moved
            for node in self.nodes:
                if node.phase in (Phase.FOLLOWING, Phase.ENDING):
                    self._cannot_write(node, error)
        if self.attempts:
            self.submission.note_attempts(self.attempts)
        if self.says_who_is_missed and (self.handout is None or self.handout.is_done):
            self._say_who_is_missed()

    def close(self) -> None:
        for node in self.nodes:
            node.close()

    # How they are.

    def facts(self) -> tuple[NodeFacts, ...]:
        return tuple(node.facts for node in self.nodes)

    def _unsettled(self) -> list[Contact]:
        now = self.carriers.now()
        return [n for n in self.nodes if n.facts.condition is None and not n.is_out_of_reach(now)]

    def is_settled(self) -> bool:
        """Whether each has sent what it has, or has been tried for long enough."""
        return not self._unsettled() and not self.copies.waiting

    def awaited(self) -> str:
        is_starting = self.handout is not None and not self.handout.is_done
        nodes = [n for n in self.nodes if n.phase is not Phase.READY] if is_starting else None
        return hosts([node.route.name for node in nodes or self._unsettled()])

    def is_any_alive(self) -> bool:
        return any(isinstance(node.facts.condition, p.Alive) for node in self.nodes)

    def has_nothing_to_fetch(self) -> bool:
        return all(node.holds_nothing for node in self.nodes)

    def is_in_flux(self) -> bool:
        """Whether the scheduler may be about to have other routes."""
        conditions = [node.facts.condition for node in self.nodes]
        if not all(isinstance(each, p.Alive | p.Over) for each in conditions):
            return True
        return bool(conditions) and not self.is_any_alive()

    def with_the_report(self) -> int:
        return sum(
            each.is_collected and each.has_seen_the_end for each in self.memory.nodes.values()
        )

    def unreached(self) -> str:
        return troubles(node for node in self.facts() if node.condition is None)

    def out_of_reach(self) -> set[str]:
        """The names of those that we have been trying in vain."""
        now = self.carriers.now()
        return {node.route.name for node in self.nodes if node.is_out_of_reach(now)}

    def lost(self) -> str:
        """Those that had the job, and that the scheduler no longer lists."""
        names = [
            key.rpartition("\n")[0]
            for key, known in self.memory.nodes.items()
            if known.token and not known.is_collected and key not in self.contacts
        ]
        return hosts(names) if self.contacts or self.memory.scheduler else ""

    def try_again_now(self) -> None:
        """A node that was out of reach may be back, with the end of its logs."""
        for node in self.nodes:
            if node.is_out_of_reach(self.carriers.now()) or not node.link:
                node.close()
                node.failures, node.is_hopeless, node.unheard_since = 0, False, None

    # Links.

    def _take_routes(self, routes: Sequence[Route]) -> None:
        listed = {key_of(route): route for route in routes}
        if len(listed) > len(self.contacts):
            make_room_for(len(listed))
        for key, route in listed.items():
            if key not in self.contacts:
                number = len(self.memory.nodes) if len(listed) > 1 else None
                known = self.memory.nodes.setdefault(key, NodeMemory(number=number))
                self.contacts[key] = Contact(route, known)
            node = self.contacts[key]
            if route.command != node.route.command:
                node.failures, node.retry_at, node.is_hopeless = 0, 0, False
                node.unheard_since = None
                if node.phase in (Phase.OPENING, Phase.SETTING_UP):
                    node.close()
                    node.condition = None
            node.route = route
        for key in self.contacts.keys() - listed.keys():
            # One that we are still listening to may have last words.
            if self.contacts[key].phase not in (Phase.FOLLOWING, Phase.ENDING):
                self.contacts.pop(key).close()

    def _connect(self, is_being_started: bool) -> None:
        now = self.carriers.now()
        opening = [node for node in self.nodes if node.phase is Phase.OPENING]
        room = MOST_LOGINS_AT_ONCE - sum(now - node.heard_at < _FOR_A_LOGIN for node in opening)
        for node in sorted(self.nodes, key=lambda node: node.retry_at):
            if node.memory.is_collected:  # perhaps by another client
                node.close()
            elif not node.link and now >= node.retry_at and room > 0:
                if node.unheard_since is None:
                    node.unheard_since = now
                if not node.route.command:
                    node.condition = None
                    continue
                room -= 1
                node.was_opened_during_the_start = is_being_started
                node.connect(self.carriers, now)

    def _listen_to(self, node: Contact) -> None:
        link = node.link
        if link:
            for message in link.receive():
                node.heard_at = self.carriers.now()
                try:
                    self._hear(node, message)
                except OSError as error:
                    self._cannot_write(node, error)
                if node.link is not link:
                    break
        if node.has_gone_silent(self.carriers.now()):
            node.failed("it has stopped answering", self.carriers.now())

    def _cannot_write(self, node: Contact, error: OSError) -> None:
        trouble = f"what it sends cannot be kept in {self.start.run.path}: {error.strerror}"
        node.failed(trouble, self.carriers.now(), is_lasting=True)

    # What a node says.

    def _hear(self, node: Contact, message: p.FromNode | HungUp) -> None:
        match message:
            case HungUp() if node.phase is not Phase.ENDING:
                self._has_hung_up(node, message)
            case p.Preparing() | p.NeedsAgent() if node.phase is Phase.OPENING:
                node.phase, node.condition = Phase.SETTING_UP, p.Preparing()
            case p.Listening():
                self._greet(node, message)
            case p.Vacant() | p.Lacks() | p.Ready() | p.Unfit() if (
                self.handout and self.handout.awaits(node)
            ):
                self.handout.hear(node, message)
            case p.Vacant() | p.Preparing() if node.phase in (Phase.OPENING, Phase.GREETED):
                self._has_no_job(node, message)
            case p.Holding():
                self._follow(node, message)
            case p.Chunk():
                self.copies.write_chunk(message, node.memory.number)
                self._is_getting_on(node)
            case p.Events():
                self._take_events(node, message)
            case p.Said():
                self.say(f"{node.route.name}: {message.text}")
            case p.Answer() if node.link:
                self.requests.hear(node.link, message)
            case p.Alive():
                node.told(p.Alive())
            case p.Over():
                self._has_ended(node, message)

    def _has_hung_up(self, node: Contact, how: HungUp) -> None:
        complaint = self.redact.text(how.complaint)
        trouble = self.submission.explain(node.route, complaint) or "the connection was lost"
        is_lasting = self.submission.is_lasting(node.route, how.complaint)
        if node.route.is_a_recording and (how.is_orderly or is_lasting):
            return self._has_nothing_more(node, "it has left no more of its logs")
        node.failed(trouble, self.carriers.now(), is_lasting)

    def _has_nothing_more(self, node: Contact, problem: str) -> None:
        """That is believed when it has been found several times in a row."""
        node.times_found_empty += 1
        if node.times_found_empty >= _TIMES_TO_BE_SURE:
            self._has_ended(node, p.Over(problem=problem))
        else:
            node.failed(problem, self.carriers.now())

    def _take_events(self, node: Contact, message: p.Events) -> None:
        self.copies.hear(message.events, self.carriers.now())
        node.events_heard = message.end
        for event in message.events:
            node.latest_event = max(node.latest_event, event.time)
            if isinstance(event, AttemptStarted):
                self.attempts = max(self.attempts, event.attempt + 1)
        for bad in account.health(message.events).left_out:
            self.submission.avoid(bad.host)

    def _is_getting_on(self, node: Contact) -> None:
        if node.unheard_since is not None:
            node.unheard_since = self.carriers.now()

    def _greet(self, node: Contact, greeting: p.Listening) -> None:
        if greeting.protocol != p.PROTOCOL:
            trouble = f"it has another version of launch, {greeting.version}. Install the same."
            return node.failed(trouble, self.carriers.now(), is_lasting=True)
        brings_the_job = self.handout is not None and self.handout.awaits(node)
        node.phase, node.condition = Phase.GREETED, None
        self._is_getting_on(node)
        node.send(p.Attach(node.route.run_dir, self.start.number, brings_the_job))

    def _has_no_job(self, node: Contact, message: p.Vacant | p.Preparing) -> None:
        if isinstance(message, p.Preparing) and self.is_cancelled:
            return node.send(p.Cancel())
        if node.memory.token:  # it has had the job, and may be about to make its record again
            return self._has_nothing_more(node, "it no longer has the job's folder")
        # The client that starts the job may have come to it since this answer was given.
        node.told(p.Preparing() if node.was_opened_during_the_start else message)
        node.close(self.carriers.now() + _BEFORE_ASKING_AGAIN)

    def _follow(self, node: Contact, holding: p.Holding) -> None:
        if holding.token != node.memory.token:
            node.memory.token, node.memory.events = holding.token, 0
        ours = {}
        for name in filter(fetched.may_be_sent, holding.files):
            if held := self.copies.held(name, node.memory.number):
                ours[name] = held
        node.phase, node.condition, node.events_heard = Phase.FOLLOWING, None, node.memory.events
        self._is_getting_on(node)
        node.send(p.Follow(node.memory.events, ours))

    def _has_ended(self, node: Contact, ending: p.Over) -> None:
        summary = dataclasses.replace(ending, files={})
        self.memory.best_ending = better(self.memory.best_ending, summary)
        node.memory.has_seen_the_end = is_the_jobs(ending)
        node.memory.has_files = ending.has_the_jobs_files
        for name, original in ending.files.items():
            if fetched.may_be_sent(name):
                if not fetched.covers(name, self.copies.held(name, node.memory.number), original):
                    return node.failed(f"{name} did not arrive whole", self.carriers.now())
        node.phase, node.condition, node.memory.problem = Phase.ENDING, None, ending.problem
        node.latest_event, node.unheard_since = math.inf, None

    # Writing it down.

    def _write_events(self) -> None:
        now = self.carriers.now()
        unheard = [
            n for n in self.nodes if n.facts.condition is None and n.phase is not Phase.ENDING
        ]
        following = [node for node in self.nodes if node.phase is Phase.FOLLOWING]
        is_current = all(node.failures or not node.route.command for node in unheard)
        reached_by_all = min((node.latest_event for node in following), default=math.inf)
        self.copies.write_events(now, is_current, reached_by_all)
        if not self.copies.waiting:
            for node in self.nodes:
                if node.phase in (Phase.FOLLOWING, Phase.ENDING):
                    node.memory.events = node.events_heard

    def _let_ended_nodes_go(self, remember: Callable[[], None]) -> None:
        ended = [node for node in self.nodes if node.phase is Phase.ENDING]
        if not ended or self.copies.waiting:
            return
        for node in ended:
            node.memory.is_collected = True
        remember()
        for node in ended:
            node.send(p.Collected())
            node.close()
            if node.memory.problem:
                self.say(f"{node.route.name}: {node.memory.problem}")

    def _say_who_is_missed(self) -> None:
        now = self.carriers.now()
        missed = [node for node in self.nodes if node.is_out_of_reach(now) and not node.is_missed]
        if missed:
            problem = troubles(node.facts for node in missed)
            self.say(f"cannot reach {problem} The job does not depend on that, and we keep trying.")
        for node in self.nodes:
            if node.is_missed and isinstance(node.condition, p.Alive):
                self.say(f"{node.route.name} can be reached again")
                node.is_missed = False
        for node in missed:
            node.is_missed = True
