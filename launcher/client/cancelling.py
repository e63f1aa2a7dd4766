"""End a job: ask its nodes, and where none can be asked, its scheduler."""

import dataclasses

from launcher.client.run import PAUSE, Run
from launcher.client.state import State, cancelled
from launcher.client.waiting import waiting_for
from launcher.model import protocol as p

_FOR_AN_AGENT_TO_ANSWER = 10
_FOR_A_POD_TO_COME_UP = 6
_FOR_THE_SCHEDULER = 60


class Cancelling:
    def __init__(self, run: Run, ask: p.Cancel) -> None:
        self.run, self.began = run, run.clock()
        self.progressed_at = self.began
        self.has_asked_the_scheduler = False
        run.ask_to_end(ask)

    def press_on(self, at_once: bool = False) -> None:
        """Call this after each step of the run. With `at_once`, the ranks get no time to save."""
        run = self.run
        if run.state.name == "running" and run.has_taken_the_cancel:
            self.progressed_at = run.clock()
        if run.scheduler and not run.state.has_ended and self._is_up_to_the_scheduler(at_once):
            self.has_asked_the_scheduler = True
            run.scheduler.cancel()

    def _is_up_to_the_scheduler(self, at_once: bool) -> bool:
        run = self.run
        assert run.scheduler
        if run.routed:  # it would remove the nodes' logs with them
            is_known = run.scheduler.said.state != "unknown" and run.is_up_to_the_scheduler
            if run.routed.nodes and run.clock() - self.began < _FOR_A_POD_TO_COME_UP:
                return False
            return is_known and run.routed.has_nothing_to_fetch()
        has_an_agent = run.near is not None and isinstance(run.near.condition, p.Alive)
        is_late = run.clock() - self.progressed_at > _FOR_AN_AGENT_TO_ANSWER
        return at_once or is_late or not has_an_agent or run.scheduler.said.state == "pending"

    @property
    def is_stuck(self) -> bool:
        """Whether it is no use waiting for the end any longer."""
        run = self.run
        if not run.is_settled():
            return False
        patience = _FOR_THE_SCHEDULER if self.has_asked_the_scheduler else _FOR_AN_AGENT_TO_ANSWER
        is_late = run.clock() - self.progressed_at > patience + 1
        return is_late or (run.state.name == "unknown" and not self._may_yet_end())

    def _may_yet_end(self) -> bool:
        """The scheduler's reply to a cancel that it has taken can be lost too."""
        scheduler = self.run.scheduler
        return bool(
            self.has_asked_the_scheduler and scheduler and scheduler.said.state != "unknown"
        )


def cancel(run: Run, force: bool = False) -> State:
    """Returns when the run has ended, or cannot be ended from here. With `force`, a run of which
    no node answers is then given up."""
    ask = p.Cancel()
    cancelling = Cancelling(run, ask)

    def awaited() -> str:
        if run.has_taken_the_cancel:
            return "the ranks to end; they have timeouts.shutdown to save"
        return f"{run.label or run.name} to take the cancel"

    with waiting_for(awaited, run.say):
        while not (run.step(PAUSE).has_ended and run.is_settled()):
            cancelling.press_on()
            if cancelling.is_stuck:
                break
    if run.state.has_ended:
        if run.routed:
            run.fetch_files()
        run.collect()
    is_any_alive = any(isinstance(node.condition, p.Alive) for node in run.nodes.facts())
    if force and not is_any_alive:
        why = f"given up with `launch cancel --force`; {run.state.detail}"
        facts = run.facts()
        if run.routed:  # its first attempt may have run unseen, so that number is not used again
            unseen = run.directory.info().get("first_attempt", 0) + 1
            facts = dataclasses.replace(facts, attempts=max(facts.attempts, unseen))
        run.give_up(cancelled(facts, ask, why))
    return run.state


def ask_without_waiting(run: Run) -> None:
    """A run with routes only has the request stored, for any client that is attached."""
    cancelling = Cancelling(run, p.Cancel())
    if not run.routed:
        run.step(0)
        cancelling.press_on()
