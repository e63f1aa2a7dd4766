"""Ask the ranks of a running job what they are doing."""

import dataclasses
from collections.abc import Callable, Sequence

from launcher.client.run import PAUSE, Run
from launcher.client.waiting import waiting_for
from launcher.errors import LaunchError, suggest
from launcher.model import protocol as p
from launcher.model.events import AttemptEnded, AttemptStarted
from launcher.model.live import Profile, RankView

_FOR_A_DUMP = 60
_FOR_A_LOOK = 20


def require_running(run: Run) -> None:
    state = run.state
    if state.name == "unknown":
        raise LaunchError(f"it is unknown whether {run.name} is running: {state.detail}")
    if state.name != "running":
        hint = "`launch report` has its verdict" if state.has_ended else "See `launch status`"
        raise LaunchError(f"{run.name} is not running ({state.name}). {hint}.")


def views(run: Run, patience: float = _FOR_A_LOOK) -> list[RankView] | None:
    """The ranks as they are now, or None if no answer comes."""
    answer = look(run, patience)
    return list(answer.views) if answer else None


def look(run: Run, patience: float) -> p.Answer | None:
    """It has a view of every rank."""
    with waiting_for(
        "the ranks to answer", run.say if patience >= _FOR_A_LOOK else lambda text: None
    ):
        answer = _ask(run, p.Look, patience)
    if not (answer and run.latest_attempt()):
        return None
    found = {(view.gang, view.rank): view for view in answer.views}
    every = (
        found.get((each.gang, rank))
        or RankView(rank, node.host, _absent(run, each), gang=each.gang)
        for each in run.latest_gangs()
        for rank, _, _, node in each.ranks()
    )
    return dataclasses.replace(answer, views=tuple(every))


def _absent(run: Run, started: AttemptStarted) -> str:
    """The state of a rank that has not answered."""
    if not started.gang:
        return "unreachable"
    for event in reversed(run.events()):
        if isinstance(event, AttemptEnded) and event.gang == started.gang:
            if event.attempt == started.attempt:
                return "failed" if event.cause else "finished"
    return "unreachable"


def profiles(run: Run, ranks: Sequence[int], seconds: float, gang: str) -> Sequence[Profile]:
    ask = p.Look(seconds=seconds, ranks=tuple(ranks), gang=gang)
    answer = run.request(ask, 2 * seconds + _FOR_A_DUMP)
    return answer.profiles if answer else ()


def gangs_named(run: Run, role: str) -> list[str]:
    """Those that the value of `--role` stands for: a role, or one replica as in `trainer.1`."""
    names = dict.fromkeys(e.gang for e in run.events() if isinstance(e, AttemptStarted) and e.gang)
    if found := [name for name in names if role in (name, name.partition(".")[0])]:
        return found
    roles = dict.fromkeys(name.partition(".")[0] for name in names)
    hint = (
        suggest(role, names if "." in role else roles)
        if names
        else "It has no roles, or has not started them yet."
    )
    raise LaunchError(f"{run.name} has no role {role}. {hint}")


def dump(run: Run) -> p.Answer | None:
    with waiting_for("the ranks' stacks", run.say):
        return _ask(run, p.Dump, _FOR_A_DUMP)


def _ask(run: Run, make: Callable[[], p.Request], patience: float) -> p.Answer | None:
    """A job that is between attempts is asked again, since it will soon have ranks."""
    deadline = run.clock() + patience
    while answer := run.request(make(), deadline - run.clock()):
        if not answer.problem:
            return answer
        run.step(4 * PAUSE)
    return None
