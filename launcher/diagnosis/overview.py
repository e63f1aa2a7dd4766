"""Boil the ranks of a running job down to a few rows, with the outliers first."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence

from launcher.model.live import RankView

_USUAL_STATES = ("running", "waiting")
_ONE_BY_ONE_UP_TO = 16
_FAR = 0.15
"""From the usual share of waiting, or of a device's time."""


def rows(views: Sequence[RankView], slow: Collection[int]) -> list[list[RankView]]:
    """`slow` are the known stragglers. Ranks share a row if they are in one state at one line."""
    waiting = _usual([view.waiting for view in views])
    device = _usual([view.device_busy for view in views])

    def oddness(view: RankView) -> tuple[bool, ...]:
        return (
            view.state not in (*_USUAL_STATES, "finished"),
            view.rank in slow,
            view.waiting is not None and view.waiting < waiting - _FAR,
            view.device_busy is not None and abs(view.device_busy - device) > 2 * _FAR,
        )

    groups: dict[object, list[RankView]] = defaultdict(list)
    for view in views:
        alike = view.state, view.location, oddness(view)
        groups[view.rank if len(views) <= _ONE_BY_ONE_UP_TO else alike].append(view)

    def place(group: list[RankView]) -> tuple[object, ...]:
        return [not odd for odd in oddness(group[0])], len(group), group[0].rank

    return sorted(groups.values(), key=place)


def _usual(values: list[float | None]) -> float:
    return statistics.median_high([value for value in values if value is not None] or [0])


def suspects(views: Sequence[RankView]) -> list[int]:
    """Where no straggler is known: the ranks that wait clearly less than most, or else the one
    that waits least."""
    known = [(view.waiting, view.rank) for view in views if view.waiting is not None]
    usual = _usual([view.waiting for view in views])
    apart = [rank for waiting, rank in sorted(known) if waiting < usual - _FAR]
    return apart or [rank for _, rank in sorted(known)[:1]]
