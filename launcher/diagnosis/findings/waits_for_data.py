"""Ranks spend much of their time waiting for a data loader."""

import statistics
from operator import attrgetter

from launcher.diagnosis.findings.history import Seen, Window
from launcher.model.findings import JobFinding
from launcher.model.samples import Samples
from launcher.worker.ranges import named

KIND = "waits_for_data"
_LEAST_SHARE = 0.3
_LEAST_IF_THE_DEVICE_IS_UNSEEN = 0.5
_LEAST_A_STEP = 0.005
"""Seconds. With less, it is the model that is a toy."""
_FLAT_OUT = 0.85
"""A worker that is busy for this share of its time can go no faster."""
_DATA = attrgetter("data")


def find(seen: Seen) -> JobFinding | None:
    proved = {rank: window for rank in seen.samples if (window := _long_wait(seen, rank))}
    if not proved:
        return None
    start = min(window.start for window in proved.values())
    unseen = (own.worker_count and not _was_looked_at(own, start) for own in seen.samples.values())
    if any(unseen) and not seen.is_over:
        return None
    # Of ranks whose loaders are equally slow, one waits for its data and the rest wait for it.
    ranks = [
        rank
        for rank, own in sorted(seen.samples.items())
        if rank in proved
        or seen.since(rank, start).share(_DATA) >= _LEAST_SHARE / 2
        or (_was_looked_at(own, start) and _is_flat_out(own))
    ]
    worst = max(proved, key=lambda rank: proved[rank].share(_DATA))
    return _describe(ranks, seen.samples[worst], proved[worst])


def _long_wait(seen: Seen, rank: int) -> Window | None:
    own = seen.samples[rank]
    least = _LEAST_SHARE
    if own.is_on_a_device:  # which may have work queued while its host loads
        if own.device_busy is None:
            least = _LEAST_IF_THE_DEVICE_IS_UNSEEN
        elif 1 - own.device_busy < _LEAST_SHARE:
            return None
    for window in seen.windows(rank):
        waited = window.share(_DATA) * window.seconds
        if window.lasts(_DATA, least) and waited >= _LEAST_A_STEP * window.steps:
            return window
    return None


def _was_looked_at(own: Samples, since: float) -> bool:
    return own.workers is not None and own.workers.time >= since


def _is_flat_out(own: Samples) -> bool:
    return bool(own.workers and (own.workers.busy or 0) >= _FLAT_OUT)


def _describe(ranks: list[int], own: Samples, window: Window) -> JobFinding:
    share, line = window.share(_DATA), own.data_line
    when = f"{1000 * share * window.seconds / window.steps:,.0f} ms a step"
    advice = "Make that line faster, or give the loader more workers and the job more CPUs."
    if window.share(attrgetter("at_epochs")) > share / 2:
        when = "mostly at the start of each epoch"
        advice = "Give the DataLoader persistent_workers=True, or make its start faster."
    elif own.workers is None:
        advice = "Give the DataLoader workers, with num_workers, or make that line faster."
    elif own.workers.location:
        line = own.workers.location
    else:
        advice = "Give the loader more workers and the job more CPUs, or make its samples cheaper."
    who = f"{named(ranks)} waits" if len(ranks) == 1 else f"{named(ranks)} wait"
    summary = f"{who} for data. That takes {share:.0%} of rank {own.rank}'s time, {when}."
    return JobFinding(KIND, tuple(ranks), summary, line, advice)


def may_only_be_first_to_wait(seen: Seen, rank: int, excess: float, since: float) -> bool:
    """For a rank that seems to be a straggler, by that share of the job's time: whether it waits
    for its loader's workers, with no proof that its peers' workers are any faster."""
    users = [each for each in seen.samples.values() if _has_had_workers(each, since)]
    waits = {each.rank: seen.since(each.rank, since).share(_DATA) for each in users}
    if rank not in waits or waits[rank] < excess / 2:
        return False
    peers = [each for each in users if each.rank != rank]
    # Workers whose rank waits about as long have no time to spare, whatever a brief look has shown.
    least = max(waits[rank], _LEAST_SHARE) / 2
    shares = (1 if waits[each.rank] >= least else _busy_since(each, since) for each in peers)
    busy = [share for share in shares if share is not None]
    return bool(peers) and not (busy and statistics.median_high(busy) < _FLAT_OUT)


def _has_had_workers(own: Samples, since: float) -> bool:
    """It has none between epochs and after the last."""
    return bool(own.worker_count) or own.had_workers_at > since


def _busy_since(own: Samples, since: float) -> float | None:
    return own.workers.busy if own.workers and _was_looked_at(own, since) else None
