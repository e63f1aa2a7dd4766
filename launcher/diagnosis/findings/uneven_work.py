"""Much time is lost to waiting, but for another rank in each step."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from launcher.diagnosis import stragglers
from launcher.diagnosis.findings.history import Seen
from launcher.model.findings import JobFinding
from launcher.model.live import Pace
from launcher.worker.ranges import named

KIND = "uneven_work"
_LEAST_LOSS = 0.2
_FEWEST_STEPS, _SHARE_OF_STEPS = 24, 0.25
_ABOVE_THE_NOISE = 2
_ADVICE = (
    "Give the ranks equal work in each step: pack sequences to one length, or put batches of like "
    "length into the same step."
)


@dataclass(frozen=True)
class _Step:
    seconds: float
    busy: Sequence[float]
    """The seconds of work of each rank in a team."""
    noise: float = 0
    """The most variance that sampling alone could give those."""


def find(seen: Seen) -> JobFinding | None:
    for team in stragglers.teams(seen.paces):
        ranks = sorted(pace.rank for pace in team)
        if not all(rank in seen.samples for rank in ranks):
            continue
        steps = list(_finely_sampled(seen, ranks)) or list(_timed_on_devices(seen, team))
        if len(steps) < _FEWEST_STEPS:
            continue
        # On a crowded machine, which rank gets a CPU last changes from step to step too.
        delay = statistics.fmean(seen.since(r, 0).share(attrgetter("delay")) for r in ranks)
        if (lost := _lost(steps)) - delay >= _LEAST_LOSS:
            most = statistics.fmean(max(step.busy) for step in steps)
            least = statistics.fmean(min(step.busy) for step in steps)
            summary = (
                f"the slowest of {named(ranks)} changes from step to step, and waiting for it "
                f"costs {lost:.0%} of the job's time. On average it works for "
                f"{1000 * most:,.0f} ms, and the fastest for {1000 * least:,.0f} ms."
            )
            return JobFinding(KIND, tuple(ranks), summary, advice=_ADVICE)
    return None


def _finely_sampled(seen: Seen, ranks: list[int]) -> Iterator[_Step]:
    by_step = [{work.step: work for work in seen.samples[rank].works} for rank in ranks]
    for number in sorted(set(by_step[0]).intersection(*by_step)):
        works = [own[number] for own in by_step]
        seconds = statistics.median(work.seconds for work in works)
        share = min(1, statistics.fmean(work.busy for work in works) / seconds)
        samples = statistics.fmean(work.samples for work in works)
        noise = seconds**2 * max(share * (1 - share), 1 / samples) / samples
        yield _Step(seconds, [work.busy for work in works], noise)


def _timed_on_devices(seen: Seen, team: list[Pace]) -> Iterator[_Step]:
    is_known = all(not pace.runs_ahead or any(each.gaps for each in pace.steps) for pace in team)
    if is_known and all(seen.samples[pace.rank].is_on_a_device for pace in team):
        for seconds, shares in stragglers.busy_by_step(team, 2 * _FEWEST_STEPS):
            yield _Step(seconds, [share * seconds for share in shares])


def _lost(steps: list[_Step]) -> float:
    """The share of time that would be saved if each rank's work were the same in every step. It is
    0 unless that is so in many steps, and is more than chance."""
    usual = statistics.fmean(step.seconds for step in steps)
    steps = [step for step in steps if step.seconds <= 4 * usual]  # no checkpoints, for instance
    by_rank = list(zip(*(step.busy for step in steps), strict=True))
    means = [*map(statistics.fmean, by_rank)]
    # Some rank is the slowest by chance alone.
    chance = statistics.pstdev(by_rank[means.index(max(means))]) / math.sqrt(len(steps))
    slowest = max(max(means) - chance, statistics.fmean(means))
    losses = [max(step.busy) - slowest for step in steps]
    if sum(loss >= usual * _LEAST_LOSS for loss in losses) < len(steps) * _SHARE_OF_STEPS:
        return 0
    spread = statistics.fmean(
        statistics.variance(busy - mean for busy, mean in zip(step.busy, means, strict=True))
        for step in steps
    )
    if spread < _ABOVE_THE_NOISE * statistics.fmean(step.noise for step in steps):
        return 0
    return sum(losses) / sum(step.seconds for step in steps)
