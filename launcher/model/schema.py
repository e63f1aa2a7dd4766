"""Every config key, with its type, default and line of documentation."""

import copy
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, Literal

from launcher.model import values
from launcher.model.findings import FindingKind
from launcher.model.light import dataclass
from launcher.model.values import Duration, Limit, Positive, SignalName, Words

GROUPS = ("backend", "accelerator", "framework", "store")
Kind = Literal[
    "exception", "exit", "signal", "out_of_memory", "early_exit", "hang", "mismatch", "timeout",
    "node_lost", "preempted", "cancelled", "start_failed", "internal_error",
]  # fmt: skip


def option(default: Any, doc: str) -> Any:
    """A dataclass field that is a config key."""
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata={"doc": doc})


def _section(kind: type) -> Any:
    return dataclasses.field(default_factory=kind)


def _warm_start(value: Any) -> str:
    try:
        return "auto" if value == "auto" else values.text(values.boolean(value))
    except ValueError:
        raise ValueError("Choose from: auto, true, false.") from None


def _module_name(value: Any) -> str:
    name = values.text(value)
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError("Give the name that the package is imported by, such as sklearn.")
    return name


def _variable_pattern(value: Any) -> str:
    pattern = values.text(value)
    if not re.fullmatch(r"[\w*?]+", pattern):
        raise ValueError("Give names or patterns, as in [HF_TOKEN,WANDB_*]. Values go in job.env.")
    return pattern


def _shell_or_words(value: Any) -> list[str]:
    if value is None or isinstance(value, list):
        return values.words(value)
    return ["sh", "-c", values.text(value)] if value != "" else []


def _argument(value: Any) -> Any:
    if isinstance(value, list):
        return [values.text(item) for item in value]
    return value if value is None or isinstance(value, bool) else values.text(value)


@dataclass(frozen=True)
class Topology:
    nodes: Annotated[str, values.node_range] = option("1", "Number of nodes, or `MIN:MAX`.")
    processes_per_node: Annotated[int | str, values.process_count] = option(
        1, "Ranks on each node, or `auto`: as many as its devices allow."
    )
    devices_per_process: Positive = option(1, "GPUs, chips or virtual CPU devices for each rank.")
    spares: int = option(0, "More nodes, which wait to replace one that is lost or left out.")
    node_rank: int | None = option(None, "This node's place in the job; assigned when unset.")
    address: str | None = option(
        None, "The address by which others reach this node; by default, from the route to them."
    )

    @property
    def min_nodes(self) -> int:
        return int(self.nodes.split(":")[0])

    @property
    def max_nodes(self) -> int:
        return int(self.nodes.split(":")[-1])

    @property
    def all_nodes(self) -> int:
        """With the spares."""
        return self.max_nodes + self.spares


@dataclass(frozen=True)
class Program:
    name: str | None = option(None, "Names the run directory; by default, after the program.")
    command: Words = option([], "A `.py` file, `-m module` or any program, with its arguments.")
    args: dict[str, Annotated[Any, _argument]] = option(
        {}, "Arguments to append, such as `lr: 0.1`. Nested keys are joined with dots."
    )
    arg_style: Literal["space", "equals", "hydra"] = option(
        "space", "How `job.args` are written: `--lr 0.1`, `--lr=0.1` or `lr=0.1`."
    )
    env: dict[str, str | None] = option({}, "Variables for every rank; `null` unsets one.")
    forward_env: list[Annotated[str, _variable_pattern]] = option(
        [], "Variables of yours, like `HF_*`, to pass to remote ranks without storing them."
    )
    send: list[str] = option([], "More files and folders for a backend that sends the code.")
    cwd: str = option(".", "The ranks' working directory.")
    python: str | None = option(
        None, "The ranks' interpreter; by default `$PYTHON_EXEC`, or the one that runs `launch`."
    )
    interpret: bool = option(True, "Run a `.py` file with `job.python`, rather than execute it.")
    wrapper: Words = option([], "A command around each rank, such as a profiler.")
    warm_start: Annotated[str, _warm_start] = option(
        "auto", "`auto`: warm where possible. `true`: refuse a job that cannot be. `false`: cold."
    )
    preload: list[Annotated[str, _module_name]] = option(
        [], "More packages that warm start may import once for all ranks, on your word."
    )
    snapshot: bool = option(False, "Run a copy of the code, made when the job is submitted.")
    observe: bool = option(True, "`false`: run nothing of ours inside the ranks, and start cold.")
    find_stragglers: bool = option(True, "Sample the ranks, and tell of any that slow the job.")
    check_training: bool = option(
        False, "Read tensors, to find replicas that differ, shared data, and where a NaN began."
    )
    ignore_findings: list[Literal[FindingKind, "all"]] = option(
        [], "Kinds of finding to keep quiet about."
    )
    stop_after_steps: Positive | None = option(
        None, "End the job, as a success, after so many steps. `launch check` sets this."
    )
    watch: bool = option(False, "Keep the nodes when the job ends, for a rerun. `--watch` sets it.")
    stop_signals: list[SignalName] = option(
        ["TERM", "INT", "HUP", "QUIT"], "Signals that end the job; the others are only passed on."
    )


@dataclass(frozen=True)
class Run:
    dir: str | None = option(None, "The run directory; by default a new one under `run.root`.")
    root: str = option("runs", "Where new run directories go.")
    id: str | None = option(None, "`LAUNCH_RUN_ID`; by default a new one.")
    reopen: bool = option(
        False, "Go on in `run.dir` as its next attempt, though its run has ended."
    )


@dataclass(frozen=True)
class Timeouts:
    init: Duration = option(900, "How long to wait for nodes to arrive, and for JAX to start.")
    settle: Duration = option(3, "With `MIN:MAX` nodes, how long to wait for more after MIN.")
    barrier: Limit = option(
        None, "torch's collective timeout and JAX's exit barrier, where the script sets none."
    )
    heartbeat: Duration = option(60, "A node that is silent for this long is lost.")
    shutdown: Duration = option(30, "Time to save work between the first signal and KILL.")
    stall: Limit = option(60, "Print who waits for whom after this long, and carry on.")
    hang: Limit = option(None, "End the attempt when ranks have waited for this long.")
    silence: Limit = option(None, "End the attempt after this long with no output or collective.")
    job: Limit = option(None, "End the job after this long.")
    watch: Limit = option(900, "With `--watch`, give the nodes up after this long with no run.")


@dataclass(frozen=True)
class Logs:
    console: Annotated[str, values.routing] = option(
        "all", "Streams to show: `all`, `none`, `stdout`, `stderr`, or by rank, `0:1,1:3`."
    )
    file: Annotated[str, values.routing] = option(
        "all", "Streams whose files are kept after a job that succeeded, in the same form."
    )
    by: Literal["rank", "local_rank"] = option("rank", "Which number those mappings go by.")
    prefix: str = option("[rank ${rank}] ", "Put before each console line.")
    max_size: Annotated[int | None, values.size] = option(
        None, "The most to keep of each stream of a rank, like `100MB`; older output is dropped."
    )
    filter_stdout: list[str] = option([], "Copy lines with any of these to `filtered_stdout.log`.")
    filter_stderr: list[str] = option([], "Copy lines with any of these to `filtered_stderr.log`.")


@dataclass(frozen=True)
class Restart:
    max: int = option(0, "How many times to restart all ranks after a failure.")
    scope: Literal["job", "role", "replica"] = option(
        "job", "With roles, what is restarted when a rank fails."
    )
    kinds: list[Kind] = option([], "Restart only after these kinds of failure; empty means any.")
    exit_codes: list[int] = option([], "Restart only after these exit codes; empty means any.")
    repeats: Positive | None = option(
        3, "Give up when this many attempts in a row raise one error in their first minute."
    )
    backoff: Duration = option(
        0.25, "Each further failure within a first minute delays the restart by this, up to 30 s."
    )
    check: Annotated[list[str], _shell_or_words] = option(
        [], "A command to run on each node before each attempt. If it fails, the node is left out."
    )
    check_timeout: Duration = option(120, "A node whose checks take longer has failed them.")


@dataclass(frozen=True)
class FlightRecorder:
    enabled: bool = option(True, "Record collectives for gloo, NCCL and HCCL.")
    size: Positive = option(2000, "How many collectives each rank remembers.")
    dump_on_timeout: bool = option(True, "NCCL and HCCL: the watchdog writes a dump.")
    pipe: bool = option(False, "NCCL and HCCL: make a pipe that asks for a dump when written to.")
    timing: bool = option(False, "NCCL and HCCL: record when the device starts each collective.")
    heartbeat: Limit = option(None, "NCCL and HCCL: abort a rank whose watchdog is stuck so long.")


@dataclass(frozen=True)
class Choice:
    """One of a group. Keys that belong to the chosen plugin are kept in `extra`."""

    name: str = "auto"
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class AcceleratorChoice(Choice):
    count: int | None = option(None, "Devices on each node, to plan for hardware that is not here.")
    visibility: Literal["all", "own"] = option(
        "all", "`all`: every rank sees the node's devices. `own`: only its own."
    )
    shortage: Literal["error", "shrink", "share"] = option(
        "error", "With too few devices: refuse, start fewer processes, or share devices."
    )
    check_health: bool = option(True, "Before each attempt, leave out a node with a faulty device.")
    bind_cpus: bool = option(False, "Bind each rank to the CPUs near its GPUs.")


@dataclass(frozen=True)
class StoreChoice(Choice):
    endpoint: Annotated[str | None, values.meeting_point] = option(
        None, "Where nodes meet: `HOST:PORT`, a path that all can see, or `env://`."
    )
    serve: bool | None = option(None, "Whether this node is the endpoint; found out when unset.")
    secret_file: str | None = option(
        None, "A file that all nodes see, holding the job's secret; made if it is missing."
    )


@dataclass(frozen=True)
class Ready:
    port: str | None = option(
        None, "It is ready once this port takes connections: a name or number."
    )
    path: str | None = option(
        None, "With `port`: once a GET of this path is answered without error."
    )
    log: str | None = option(None, "Once it has printed a line with this text.")
    command: Annotated[list[str], _shell_or_words] = option(
        [], "Once this command succeeds. It has the variables of the role's first rank."
    )
    timeout: Limit = option(None, "How long it may take; by default, `timeouts.init`.")

    @property
    def has_a_probe(self) -> bool:
        return bool(self.port or self.log or self.command)


ROLE_SECTIONS = (
    "job", "topology", "accelerator", "framework", "timeouts", "logs", "restart", "flight_recorder",
)  # fmt: skip


@dataclass(frozen=True)
class Role:
    service: bool = option(False, "It serves the others, and is stopped when they have finished.")
    replicas: Positive = option(1, "How many copies to run, each a world of its own.")
    ports: list[str] = option([], "Names for free ports, which `${port:NAME}` gives.")
    after: list[str] = option([], "Roles that must be ready before this one starts.")
    beside: str | None = option(
        None, "Run on another role's first node, or on `ROLE.last` or `ROLE.every`."
    )
    own_nodes: bool = option(False, "Share nodes only with roles that ask to be `beside` it.")
    ready: Ready = _section(Ready)
    job: Program = _section(Program)
    topology: Topology = _section(Topology)
    accelerator: AcceleratorChoice = _section(AcceleratorChoice)
    framework: Choice = _section(Choice)
    timeouts: Timeouts = _section(Timeouts)
    logs: Logs = _section(Logs)
    restart: Restart = _section(Restart)
    flight_recorder: FlightRecorder = _section(FlightRecorder)
    node_keys: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The keys of `backend`, such as the image, in which its nodes differ from the job's."""
    nodes: tuple[tuple[int, ...], ...] = ()
    """For each replica, the node ranks that it has been placed on."""

    @property
    def processes_per_node(self) -> int:
        return int(self.topology.processes_per_node)

    @property
    def devices_per_node(self) -> int:
        if self.accelerator.name == "cpu":
            return 0
        return self.processes_per_node * self.topology.devices_per_process

    @property
    def is_a_plain_server(self) -> bool:
        """Such a program may make groups of its own, which torchrun's variables would confuse."""
        return self.service and self.processes_per_node * self.topology.max_nodes == 1


@dataclass(frozen=True)
class Config:
    topology: Topology = _section(Topology)
    job: Program = _section(Program)
    run: Run = _section(Run)
    timeouts: Timeouts = _section(Timeouts)
    logs: Logs = _section(Logs)
    restart: Restart = _section(Restart)
    flight_recorder: FlightRecorder = _section(FlightRecorder)
    backend: Choice = _section(Choice)
    accelerator: AcceleratorChoice = _section(AcceleratorChoice)
    framework: Choice = _section(Choice)
    store: StoreChoice = _section(StoreChoice)
    listeners: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """The keys that were set in each listener's section."""
    roles: dict[str, Role] = dataclasses.field(default_factory=dict)
    roles_here: tuple[str, ...] = ()
    """If given, the only roles that the node can run. See `on_nodes_of`."""

    def of_role(self, name: str) -> "Config":
        """As that role's ranks and plugins see it."""
        role = self.roles[name]
        own = {section: getattr(role, section) for section in ROLE_SECTIONS}
        return dataclasses.replace(
            self.with_backend_keys(role.node_keys), roles={}, roles_here=(), **own
        )

    def with_backend_keys(self, keys: dict[str, Any]) -> "Config":
        backend = dataclasses.replace(self.backend, extra=self.backend.extra | keys)
        return dataclasses.replace(self, backend=backend)

    def on_nodes_of(self, names: tuple[str, ...]) -> "Config":
        """For nodes that have only these roles, whose `node_keys` are the same."""
        keys = self.roles[names[0]].node_keys
        config = dataclasses.replace(self.with_backend_keys(keys), roles_here=names)
        processes = config._on_the_fullest_node(lambda role: role.processes_per_node)
        topology = dataclasses.replace(config.topology, processes_per_node=processes)
        if not config.devices_for(processes):
            config = dataclasses.replace(config, accelerator=AcceleratorChoice(name="cpu"))
        return dataclasses.replace(config, topology=topology)

    @property
    def programs(self) -> list[Program]:
        """Those that are run: each role's, or else the job's own."""
        return [role.job for role in self.roles.values()] or [self.job]

    def with_programs(self, change: Callable[[Program], Program]) -> "Config":
        """The job's own is changed too, which has no command if only its roles do."""
        roles = {n: dataclasses.replace(r, job=change(r.job)) for n, r in self.roles.items()}
        return dataclasses.replace(self, job=change(self.job), roles=roles)

    @property
    def time_to_stop(self) -> float:
        """The most that ranks get after the first signal. Services get theirs after the others."""
        if not self.roles:
            return self.timeouts.shutdown
        return sum(
            max((r.timeouts.shutdown for r in self.roles.values() if r.service == turn), default=0)
            for turn in (False, True)
        )

    def devices_for(self, processes: int) -> int:
        """How many a node needs for that many ranks. With roles, it is what the fullest needs."""
        if not self.roles:
            return processes * self.topology.devices_per_process
        return self._on_the_fullest_node(lambda role: role.devices_per_node)

    def _on_the_fullest_node(self, need: Callable[[Role], int]) -> int:
        needed = Counter[int]()
        for name in self.roles_here or self.roles:
            for index in itertools.chain(*self.roles[name].nodes):
                needed[index] += need(self.roles[name])
        return max(needed.values())


def keys(kind: Any) -> dict[str, "dataclasses.Field[Any]"]:
    """The config keys of a section, or of a plugin's options."""
    fields = dataclasses.fields(kind)
    if issubclass(kind, Choice | Role):
        return {field.name: field for field in fields if field.metadata}
    return {field.name: field for field in fields}


def sections() -> dict[str, Any]:
    """Other than `roles`, and those of listeners."""
    others = ("listeners", "roles", "roles_here")
    fields = (field for field in dataclasses.fields(Config) if field.name not in others)
    return {field.name: field.default_factory for field in fields}
