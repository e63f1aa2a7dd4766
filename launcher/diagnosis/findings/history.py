"""What is remembered of each rank, and the stretches of it that findings are judged on."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from launcher.model.live import Pace
from launcher.model.samples import Period, Samples, Tensors

_MOST_PERIODS = 96
_MOST_PAUSES, _MOST_WORKS, _MOST_BATCHES, _MOST_OTHERS = 128, 80, 32, 16
_ADDED_UP = ("steps", "data", "at_epochs", "waiting", "collecting", "delay", "runnable")
_FEWEST_PERIODS = 8


@dataclass(frozen=True)
class Seen:
    """All that is known of one gang's attempt."""

    hosts: Mapping[int, str]
    """Of every rank."""
    samples: Mapping[int, Samples] = field(default_factory=dict)
    tensors: Mapping[int, Tensors] = field(default_factory=dict)
    paces: Sequence[Pace] = ()
    now: float = 0
    is_over: bool = False
    """Nothing more will come."""
    has_succeeded: bool = False
    least_seconds: float = 5
    least_steps: int = 20
    """How long something must have lasted to count."""

    def windows(self, rank: int) -> Iterator["Window"]:
        """Ever longer stretches that end with the rank's latest period, and are long enough."""
        periods = self.samples[rank].periods
        length = _FEWEST_PERIODS // 2
        while length < 2 * len(periods):
            window, length = Window(periods[-length:]), 2 * length
            if window.seconds >= self.least_seconds and window.steps >= self.least_steps:
                yield window

    def since(self, rank: int, start: float) -> "Window":
        return Window([each for each in self.samples[rank].periods if each.end > start])


class Window:
    def __init__(self, periods: Sequence[Period]) -> None:
        self.periods = periods
        self.seconds = sum(each.end - each.start for each in periods)
        self.steps = sum(each.steps for each in periods)

    @property
    def start(self) -> float:
        return self.periods[0].start

    def share(self, spent: Callable[[Period], float]) -> float:
        return sum(map(spent, self.periods)) / self.seconds if self.seconds else 0

    def parts(self, count: int) -> list["Window"]:
        """Of about equal length. One is empty where a period is longer than a part."""
        parts: list[list[Period]] = [[] for _ in range(count)]
        length = self.periods[-1].end - self.start
        for period in self.periods:
            middle = (period.start + period.end) / 2 - self.start
            parts[min(int(count * middle / length), count - 1)].append(period)
        return [*map(Window, parts)]

    def lasts(self, spent: Callable[[Period], float], least: float) -> bool:
        """Whether the share is at least that, and does not come from one episode."""
        is_spread = all(part.share(spent) >= least / 2 for part in self.parts(2))
        return self.share(spent) >= least and is_spread


def extended(earlier: Samples | None, news: Samples) -> Samples:
    """Older periods are merged, so that a few dozen cover a run of any length."""
    if earlier is None or earlier.steps_are_calls != news.steps_are_calls:
        return news
    periods = [*earlier.periods, *news.periods]
    while len(periods) > _MOST_PERIODS:
        periods = _thinned(periods)
    return dataclasses.replace(
        news,
        periods=tuple(periods),
        pauses=(*earlier.pauses, *news.pauses)[-_MOST_PAUSES:],
        works=(*earlier.works, *news.works)[-_MOST_WORKS:],
    )


def _thinned(periods: list[Period]) -> list[Period]:
    """Merge the two neighbours that are shortest for their age."""
    now = periods[-1].end

    def coarseness(index: int) -> float:
        first, second = periods[index : index + 2]
        return (second.end - first.start) / ((now - first.start) or 1)

    at = min(range(len(periods) - 1), key=coarseness)
    first, second = periods[at : at + 2]
    sums = {name: getattr(first, name) + getattr(second, name) for name in _ADDED_UP}
    return [
        *periods[:at],
        dataclasses.replace(second, start=first.start, **sums),
        *periods[at + 2 :],
    ]


def with_more_tensors(earlier: Tensors | None, news: Tensors) -> Tensors:
    if earlier is None:
        return news
    feeding = news.feeding or earlier.feeding
    if news.feeding and earlier.feeding:
        batches = (*earlier.feeding.batches, *news.feeding.batches)[-_MOST_BATCHES:]
        feeding = dataclasses.replace(news.feeding, batches=batches)
    return Tensors(
        news.rank,
        feeding,
        (*earlier.replicas, *news.replicas)[-_MOST_OTHERS:],
        (*earlier.troubles, *news.troubles)[-_MOST_OTHERS:],
        earlier.damage or news.damage,
    )
