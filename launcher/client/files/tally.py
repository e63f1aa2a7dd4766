"""Of which starts and nodes a run directory has all the job's files. Deleting on a node needs this.

It is apart from the list of the files, which can be long, because many commands read it.
"""

from dataclasses import dataclass, field

from launcher.client.memory import key_of
from launcher.errors import LaunchError
from launcher.model import records
from launcher.model.job import Route
from launcher.runs.directory import RunDir
from launcher.runs.files import read_json, write_record

_FILE = "fetched.json"


@dataclass
class Tally:
    final_for: int = -1
    """The latest start of which nothing more is to be fetched."""
    emptied: dict[str, int] = field(default_factory=dict)
    """For each node, the latest start after which it had nothing that we lack."""
    given_up_to: int = -1
    """The latest start of which the user wants nothing that we lack."""
    kept_by: tuple[int, ...] = ()
    """The starts whose keepers could not be asked, and may have files that were set aside."""
    left: str = ""
    """What is still on the nodes, in words."""
    has_lost_files: bool = False
    """A disk is gone for which no copies make up, and the user has not given its files up."""

    @classmethod
    def of(cls, run: RunDir) -> "Tally":
        try:
            return records.load(cls, read_json(run.own / _FILE) or {})
        except TypeError as error:
            raise LaunchError(f"{run.own / _FILE} is damaged: {error}. Remove it.") from None

    def save(self, run: RunDir) -> None:
        write_record(run.own / _FILE, self)

    def has_all_of(self, route: Route, start: int) -> bool:
        return max(self.given_up_to, self.emptied.get(key_of(route), -1)) >= start

    def note_emptied(self, route: Route, start: int) -> None:
        self.emptied[key_of(route)] = max(start, self.emptied.get(key_of(route), -1))
