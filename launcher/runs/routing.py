"""Which of a rank's streams are shown, and under which prefix."""

import string

from launcher.model import values
from launcher.model.gangs import role_and_replica
from launcher.model.schema import Logs


def streams_for(spec: str, number: int) -> int:
    return next((streams for ranks, streams in values.routes(spec) if number in ranks), 0)


def route(logs: Logs, rank: int, local_rank: int) -> int:
    """The streams of a rank that the console shows, as bits."""
    return streams_for(logs.console, rank if logs.by == "rank" else local_rank)


def prefix_for(logs: Logs, gang: str = "", **names: object) -> str:
    """`names` are rank, local_rank, node_rank, host and attempt."""
    role, replica = role_and_replica(gang)
    template = f"[{gang} ${{rank}}] " if gang and logs.prefix == Logs().prefix else logs.prefix
    return string.Template(template).safe_substitute(names, role=role, replica=replica)
