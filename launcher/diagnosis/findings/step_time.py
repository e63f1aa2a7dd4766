"""Where a step's time goes."""

import statistics
from collections.abc import Collection
from operator import attrgetter

from launcher.diagnosis.findings.history import Window
from launcher.model.findings import StepTime
from launcher.model.samples import Samples

_SHARES = ("computing", "data", "waiting", "collecting")


def of(ranks: Collection[Samples]) -> StepTime | None:
    """Over all that is remembered of them. None if they have made no step after their first."""
    return mean([timed for each in ranks if (timed := _of_one(each))])


def _of_one(rank: Samples) -> StepTime | None:
    window = Window(rank.periods)
    if not window.steps:
        return None
    data, waiting, collecting = (window.share(attrgetter(name)) for name in _SHARES[1:])
    computing = max(0, 1 - data - waiting - collecting)
    return StepTime(rank.steps, window.seconds / window.steps, computing, data, waiting, collecting)


def mean(ranks: Collection[StepTime]) -> StepTime | None:
    if not ranks:
        return None
    computing, data, waiting, collecting = (
        round(statistics.fmean(map(attrgetter(name), ranks)), 3) for name in _SHARES
    )
    seconds = round(statistics.median(each.seconds for each in ranks), 5)
    return StepTime(
        max(each.steps for each in ranks), seconds, computing, data, waiting, collecting
    )
