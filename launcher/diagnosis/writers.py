"""A rank that has failed on a file which another rank was still writing."""

import dataclasses
import os
from collections.abc import Sequence

from launcher.diagnosis import describe
from launcher.model.evidence import Cause, RankEvidence, Writing
from launcher.worker.ranges import named

_ADVICE = (
    "Have the other ranks wait at a barrier until the file is written. Or write it under another "
    "name and then rename it, so that no rank can see a part of it."
)
_CLOCK_SLACK = 0.5


def with_the_writer(cause: Cause, ranks: Sequence[RankEvidence]) -> Cause:
    """Add the ranks that had a file open for writing when the culprit had failed on it."""
    errors = [rank.error for rank in ranks if rank.rank in cause.ranks and rank.error]
    if cause.kind != "exception" or not errors:
        return cause
    files = {file for error in errors for file in error.files}
    since = min(error.time for error in errors) - _CLOCK_SLACK
    found = [
        (rank.rank, each)
        for rank in ranks
        if rank.rank not in cause.ranks
        for each in rank.writing
        if each.file in files and each.seen_at >= since
    ]
    if not found:
        return cause
    file = found[0][1].file
    writers = {number: each for number, each in found if each.file == file}
    who, name = named(writers).capitalize(), os.path.basename(file.path)
    return dataclasses.replace(
        cause,
        summary=f"{cause.summary.rstrip('.')}. {who} still had {name} open for writing",
        places=describe.grouped((number, _words(each)) for number, each in writers.items()),
        advice=_ADVICE,
    )


def _words(writing: Writing) -> str:
    lines = [f"{each.file}:{each.line}, in {each.function}" for each in writing.lines]
    who = "a child process writes" if writing.is_by_a_child else "writes"
    return f"{who} {writing.file.path}{' at ' if lines else ''}{', or at '.join(lines)}"
