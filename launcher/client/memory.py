"""What clients have heard of a run that is not on this machine, kept for the next command.

It is a note of what was said, and no ending: a node's own report always replaces it.
"""

from dataclasses import dataclass, field

from launcher.client.state import State, better
from launcher.errors import LaunchError
from launcher.model import protocol as p
from launcher.model import records
from launcher.model.job import Route, Status
from launcher.runs.files import read_json, write_json
from launcher.runs.start import Start
from launcher.worker.debug import swallow

_FILE = "heard.json"


@dataclass
class NodeMemory:
    number: int | None = None
    """It tells this node's files from those of others. None for a job's only node."""
    token: str = ""
    """That of its directory. Empty if its agent has never been heard of."""
    events: int = 0
    """The offset up to which the run directory has its events."""
    is_collected: bool = False
    has_seen_the_end: bool = False
    """It had the job's report, and not only its own account."""
    has_files: bool = False
    """It had some of the job's own as it ended."""
    problem: str = ""


@dataclass
class Memory:
    heard_at: float = 0
    """When a node or the scheduler last answered, by the wall clock."""
    state: State | None = None
    """As it was then."""
    scheduler: Status | None = None
    """How the scheduler said that the job had ended. It forgets that later."""
    best_ending: p.Over | None = None
    nodes: dict[str, NodeMemory] = field(default_factory=dict)
    is_complete: bool = False
    """The run has its report, and no node has anything left to fetch."""
    is_given_up: bool = False


def key_of(route: Route) -> str:
    return f"{route.name}\n{route.run_dir}"


def load(start: Start) -> Memory:
    with swallow(LaunchError, TypeError):  # all of it can be asked for again
        return records.load(Memory, read_json(start.path / _FILE) or {})
    return Memory()


def save(start: Start, memory: Memory) -> None:
    """Add to `memory` what another client has achieved meanwhile, and store it. If two do this at
    the same moment, the worst that follows is that a node is asked once more."""
    stored = load(start)
    for key, theirs in stored.nodes.items():
        ours = memory.nodes.setdefault(key, theirs)
        if theirs.is_collected and not ours.is_collected:
            vars(ours).update(vars(theirs))
    if stored.best_ending:
        memory.best_ending = better(memory.best_ending, stored.best_ending)
    memory.is_complete |= stored.is_complete
    memory.is_given_up |= stored.is_given_up
    write_json(start.path / _FILE, records.dump(memory))
