"""What passes between `launch` and a backend."""

import dataclasses
import itertools
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any, Literal

from launcher.model.light import dataclass
from launcher.model.program import AGENT_COMMAND, RECORD
from launcher.model.report import Report
from launcher.model.resource import Resource
from launcher.model.schema import Config, Role
from launcher.model.shipment import Shipment


def shell_path(path: str) -> str:
    """Quoted for a shell, which still fills in a leading `~/`."""
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)


@dataclass(frozen=True)
class RoleFacts:
    """As the fields of `Job` with these names."""

    frameworks: tuple[str, ...] = ()
    shebang: tuple[str, ...] = ()


@dataclass(frozen=True)
class Job:
    """A config that is ready to run: its paths are absolute and its `auto`s are settled."""

    config: Config
    run_id: str
    run_dir: str
    frameworks: tuple[str, ...] = ()
    secret: str = field(default="", repr=False)
    code: dict[str, str] = field(default_factory=dict)
    shebang: tuple[str, ...] = ()
    """If the command is itself a Python script: its interpreter, any flags, and its path."""
    terminal: tuple[int, ...] = ()
    """The streams, 1 and 2, that the console shows on a terminal of this machine."""
    resource: Resource = Resource()
    """What the job's accelerator is called, unless that is `auto`."""
    shipment: Shipment | None = None
    """Set if the backend ships code."""
    code_prefix: str = ""
    """On a node that it was shipped to: what stands before the paths that the client knows."""
    client_run_dir: str = ""
    """On such a node: the run directory that the user knows."""
    files_dir: str = ""
    """On such a node: $LAUNCH_RUN_DIR, which may be apart from the node's run directory."""
    placement: "Placement | None" = None
    """On a node whose route has one."""
    is_sent_its_files: bool = False
    """It is resumed, and its ranks must wait until the client has said which files it has."""
    starts_with_files: tuple[int, ...] = ()
    """The earlier starts whose nodes still have files that the client lacks."""
    earlier_folders: str = ""
    """A pattern for the names that an earlier release gave the run's folders on nodes."""

    token: str = ""
    """Tells this run from any other, and stays the same when it is resumed."""
    resumed: int = 0
    """How often the run has been resumed."""
    first_attempt: int = 0
    devices: tuple[str, ...] = ()
    """If given, the ids of the only devices that it may use, as one of a local sweep."""
    overrides: tuple[str, ...] = ()
    """How it was asked for, as `launch runs` shows it."""
    plugins: dict[str, bool] = field(default_factory=dict)
    """Other people's plugins that it uses, each with whether it cannot do without."""
    is_a_checkup: bool = False
    """For `launch doctor`: each node says what it finds out about itself."""
    sweep: str = ""
    """The folder of the sweep that it is a trial of."""
    roles: dict[str, RoleFacts] = field(default_factory=dict)
    role: Role | None = None
    """It is set only in what `of_role` returns."""

    def of_role(self, name: str) -> "Job":
        """That role, as a job of its own."""
        return dataclasses.replace(
            self,
            config=self.config.of_role(name),
            roles={},
            role=self.config.roles[name],
            **vars(self.roles[name]),
        )

    @property
    def parts(self) -> list["Job"]:
        """One for each program that it runs: its roles, or else itself."""
        return [*map(self.of_role, self.roles)] or [self]

    def kinds_of_node(self) -> list[tuple[tuple[int, ...], "Job"]]:
        """The node ranks that are alike in the backend's `node_keys`, each group with the job as
        those nodes should have it. The first has node 0. Most jobs have only one."""
        roles, count = self.config.roles, self.config.topology.all_nodes
        if not any(role.node_keys for role in roles.values()):
            return [(tuple(range(count)), self)]
        cheapest = min(roles.values(), key=lambda role: role.devices_per_node)
        keys_of = [cheapest.node_keys] * count  # for a node that has no role
        for role in roles.values():
            for node in itertools.chain(*role.nodes):
                keys_of[node] = role.node_keys
        kinds = []
        for first, keys in enumerate(keys_of):
            if keys not in keys_of[:first]:
                nodes = tuple(node for node in range(count) if keys_of[node] == keys)
                names = tuple(name for name, role in roles.items() if role.node_keys == keys)
                config = self.config.on_nodes_of(names)
                resource = self.resource if config.devices_for(0) else Resource()
                kinds.append((nodes, dataclasses.replace(self, config=config, resource=resource)))
        return kinds

    @property
    def own_dir(self) -> str:
        """A folder inside the run directory, new for each submission, in which a backend can keep
        files of its own without meeting the user's."""
        return f"{self.run_dir}/{RECORD}/start-{self.resumed}"

    @property
    def agent_command(self) -> list[str]:
        """Runs this job's agent on any node that sees the run directory and has us installed."""
        return [*AGENT_COMMAND, self.own_dir]

    @property
    def relay_command(self) -> list[str]:
        """Run on a node that has us installed, with its stdin and stdout leading to the client,
        this is given the job, starts its agent, and sends back what that writes. See `Route`."""
        return [*AGENT_COMMAND, "--relay"]

    @property
    def warning_file(self) -> str:
        """Creating this file warns the job that it will be stopped soon."""
        return f"{self.own_dir}/warning"

    @property
    def requeue_file(self) -> str:
        """Exists when the job has stopped and wants the scheduler to start it again. It has a line
        for each host that the scheduler should then avoid."""
        return f"{self.own_dir}/requeue"

    def start_here(self, detach: bool = False) -> "Submission":
        """What `submit` returns to have the client run the agent on its own machine, for as long as
        the client lives unless `detach`."""
        return OnThisMachine(detach)


@dataclass(frozen=True)
class Status:
    """What a scheduler says of a job.

    `ended` needs proof: the scheduler has answered, it is the one that was given the job, and no
    process of the job is running or will be started. Anything less is `unknown`.
    """

    state: Literal["pending", "running", "ended", "unknown"]
    reason: str = ""
    """Why it is pending or unknown, or how it ended, in the scheduler's words."""
    kind: str = "node_lost"
    """The verdict's kind, should the job have ended without a report from any node. It is
    `succeeded` if the scheduler's own record proves that."""
    is_hopeless: bool = False
    """It is pending, and can never start. The client that submitted it then cancels it."""


@dataclass(frozen=True)
class Request:
    """What a backend is about to ask for. `launch plan` prints the very same."""

    jobs: tuple[Job, ...]
    text: str | None = None
    wait: Callable[[str], None] | None = field(default=None, compare=False)
    """If given, the backend may wait for room in a queue. It calls this with the reason between
    its tries, and lets whatever that raises through."""


@dataclass(frozen=True)
class Route:
    """The way to one node that shares no disk with the client."""

    name: str
    """For messages."""
    command: Sequence[str]
    """Run on the client, it runs `job.relay_command` on the node. It may be run many times."""
    run_dir: str
    """Where the node keeps its own run directory."""
    script: str = ""
    """For a command that is a shell: see `shipping.route_script`."""
    placement: "Placement | None" = None
    """If given, it is completed with the node's rank and a place to meet, as `Job.placement`."""
    starts_itself: bool = False
    """The node needs no client to give it the job. Its route has no command while it cannot
    be reached."""
    is_a_recording: bool = False
    """The command prints what such a node has left as it ended. If it keeps ending well without
    printing all of that, the node has left no more."""
    keeps_files: bool = False
    """It leads to a keeper, which outlives the job's nodes."""

    @property
    def input(self) -> str:
        return f"run_dir={shell_path(self.run_dir)}\n{self.script}" if self.script else ""


class Submission:
    """A job that a backend has accepted."""

    handle: Mapping[str, Any] = {}
    """JSON that is stored in the run directory, for `Backend.attach`."""
    label: str = ""
    """What the scheduler calls it: "Slurm job 12"."""
    detached: bool = False
    """`launch` should return now rather than follow it."""
    came_with_the_next: bool = False
    """The next job of the request has been accepted too, so `launch` must not stop after this."""

    def poll(self, soon: bool) -> Status:
        """Ask the scheduler, and change nothing. It is called many times a second, so repeat the
        last answer rather than make a costly call each time. With `soon`, someone is waiting for
        a change, so ask again within a second or two."""
        raise NotImplementedError

    def cancel(self) -> None:
        """Take the job out of the queue, or end it now. It is repeated every few seconds until
        `poll` says that the job has ended, so a call that fails need not be tried again."""
        raise NotImplementedError

    def messages(self) -> list[str]:
        """New lines for the user's console."""
        return []

    def routes(self) -> Sequence[Route]:
        """One for each node that has or had the job, if the nodes do not see the run directory.

        The list may change after each `poll`. Nodes are told apart by `name` and `run_dir`. Leave
        one out only when nothing can ever be fetched from it.
        """
        return ()

    @property
    def has_routes(self) -> bool:
        """Override this if `routes` is empty until the nodes exist."""
        return bool(self.routes())

    def file_routes(self) -> Sequence[Route]:
        """The ways to all that may hold the job's own files. The first is the best place to put
        some. Raises LaunchError if that cannot be found out now. It is called in another thread."""
        return self.routes()

    def remove_files(self) -> None:
        """Remove whatever keeps the job's files beyond its nodes. They have been fetched, or given
        up. It may be called again later."""

    def explain(self, route: Route, complaint: str) -> str | None:
        """Why a route's command failed, given the end of its stderr. None is not worth telling."""
        return complaint.rpartition("\n")[2]

    def is_lasting(self, route: Route, complaint: str) -> bool:
        """Whether a route's command would surely fail in the same way if it were run again."""
        return False

    def revise(self, report: Report) -> Report:
        """Add what only the scheduler knows to the report that has come by a route."""
        return report

    def avoid(self, host: str) -> None:
        """A job with routes has left that machine out. Keep the replacement away from it."""

    def note_attempts(self, count: int) -> None:
        """The client has the logs of so many attempts of a job with routes. If all its nodes can
        be replaced at once, leave word for the new ones to count on from there. It is called again
        and again with the same number."""

    def tend(self) -> None:
        """Remove what keeps the scheduler from replacing a lost node. Only the client that has
        submitted the job calls this, after each `poll`."""

    def clean_up(self) -> None:
        """Remove the job from the scheduler. It is called only when the job has ended and all that
        the routes lead to has been fetched, and never by a command that only looks. It may be
        called again later."""


class OnThisMachine(Submission):
    """See `Job.start_here`."""

    def __init__(self, detached: bool) -> None:
        self.detached = detached


@dataclass(frozen=True)
class Placement:
    node_rank: int | None = None
    nodes: int | None = None
    """How many nodes were granted. No other will join."""
    meeting_file: str | None = None
    """A file that all nodes see, in which the first can publish its address and a free port."""
    endpoint: str | None = None
    """`HOST:PORT` at which the nodes meet, unless the user has set store.endpoint."""
    other_endpoints: tuple[str, ...] = ()
    """More ways to reach the same."""
    serves: bool | None = None
    """Whether this node is at `endpoint`; found out from the address when unset."""
    host: str | None = None
    """The machine's name for verdicts, if that is not the host name."""
    processes: int | None = None
    """In place of topology.processes_per_node."""
    problem: str | None = None
    """Why this node cannot run its ranks. It joins the others only to say so."""
    replacements: int = 0
    """How many lost nodes the job waits to have replaced, besides any that restart.max allows."""
    first_attempt: int = 0
    """For a node that replaces one whose attempts it cannot see."""
    replaces: Literal["node", "job", "nothing"] | None = None
    """What the scheduler gives a job that has left a node out and has no spare: another node, a
    whole new allocation, or nothing. By default, someone may start another node by hand."""
    linger: float = 0
    """How long a node that starts itself waits for a client, if its results are large."""
    disk_outlives_it: bool = False
    """Of a node that starts itself: the job's files are on a volume, and do not end with it."""
    keepers: tuple[str, ...] = ()
    """`HOST:PORT` of a `keeper_script`, which keeps copies of the job's files beyond its nodes.
    Any after the first are of earlier starts, and are only read."""


@dataclass(frozen=True)
class Interruption:
    kind: str
    summary: str
    signal: str = "TERM"
    requeue: bool = False
    only_this_node: bool = False
    """The others go on, if the job can do without it."""
