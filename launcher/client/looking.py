"""Ask the ranks of a running job what they are doing."""

import dataclasses
from collections.abc import Callable, Sequence

from launcher.client.run import PAUSE, Run
from launcher.client.waiting import waiting_for
from launcher.errors import LaunchError
from launcher.model import protocol as p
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
    if not (answer and (attempt := run.latest_attempt())):
        return None
    found = {view.rank: view for view in answer.views}
    hosts = (node.host for node in attempt.nodes for _ in range(node.processes))
    every = (found.get(n) or RankView(n, host, "unreachable") for n, host in enumerate(hosts))
    return dataclasses.replace(answer, views=tuple(every))


def profiles(run: Run, ranks: Sequence[int], seconds: float) -> Sequence[Profile]:
    ask = p.Look(seconds=seconds, ranks=tuple(ranks))
    answer = run.request(ask, 2 * seconds + _FOR_A_DUMP)
    return answer.profiles if answer else ()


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
