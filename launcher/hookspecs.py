"""The whole plugin contract. docs/plugins.md walks through an example.

A plugin is a module named by an entry point in the group `launch.plugins`. It marks functions
with `@hookimpl` and imports from this module and from `launcher.store`, nothing else of ours.
The built-in backends, accelerators, frameworks and stores are written the same way.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pluggy

from launcher import shipping
from launcher.command import ask_ranks_python
from launcher.errors import LaunchError, Unconfirmed
from launcher.model import schema
from launcher.model.evidence import Abort, Dump, Frame, Operation, RankEvidence
from launcher.model.finding import Finding
from launcher.model.job import (
    Interruption,
    Job,
    Placement,
    Request,
    Route,
    Status,
    Submission,
)
from launcher.model.plan import Device, Fault, Inventory, Node, Slot, Usage
from launcher.model.report import Report
from launcher.model.resource import Resource
from launcher.model.schema import Config, option
from launcher.model.values import Duration, Limit, Positive, SignalName, Size, Words, join_endpoint

if TYPE_CHECKING:
    from launcher.store import Store
    from launcher.worker.observer import Observer as Observer

__all__ = [
    "Abort", "Accelerator", "Backend", "Config", "Device", "Dump", "Duration", "Fault", "Finding",
    "Frame", "Framework", "Interruption", "Inventory", "Job", "LaunchError", "Limit", "Listener",
    "Node", "Operation", "Placement", "Positive", "Preload", "Provider", "RankEvidence", "Report",
    "Request", "Resource", "Route", "SignalName", "Size", "Slot", "Status", "StoreType",
    "Submission", "Unconfirmed", "Usage", "Words", "hookimpl", "join_endpoint", "option",
    "shipping",
]  # fmt: skip

hookimpl = pluggy.HookimplMarker("launch")
hookspec = pluggy.HookspecMarker("launch")


@hookspec
def launch_providers() -> Iterable[Provider]:
    """The backends, accelerators, frameworks, stores and listeners that this plugin adds."""
    return ()


@hookspec
def launch_recipes() -> Path | None:
    """A folder of YAML files, each of which becomes a `+recipe=NAME`."""


@hookspec
def launch_preload() -> Preload | None:
    """Packages that warm start may import once, for all the ranks of a node."""


@hookspec
def launch_event(event: Mapping[str, Any]) -> None:
    """Hear each line of events.jsonl, once for the whole job, on the node that coordinates it.

    Listeners run in a thread of their own. One that raises is reported and the job goes on. For
    one that has config keys, see `Listener`.
    """


@hookspec(firstresult=True)
def launch_surroundings(
    environ: Mapping[str, str],
    given: frozenset[str],
    values: Mapping[str, Any],
    typed: frozenset[str],
) -> dict[str, Any] | None:
    """Config values that follow from where `launch` was started, such as inside a scheduler's
    task. `given` holds the keys that the user set, which should be left alone, and `values` what
    they were set to, unchecked. `typed` are the keys of the overrides, which no file has set. Take
    only the arguments that you need.

    The first plugin that does not return None decides. One for a launcher that runs inside other
    schedulers' tasks should be marked `@hookimpl(tryfirst=True)`."""


@hookspec
def launch_hidden_variables(environ: Mapping[str, str]) -> Iterable[str]:
    """The names of those of a node's variables that its ranks must not inherit, because they
    describe the task that `launch` runs in. `job.env` can still set them. Must be pure."""
    return ()


@hookspec
def launch_cautions(environ: Mapping[str, str]) -> Iterable[str]:
    """What will not work because of where `launch` was started: a line each for the console and
    for `launch plan`. Runs on each node. A provider has `Provider.cautions` for this."""
    return ()


@dataclass(frozen=True)
class Preload:
    """A plugin's word for installed packages, by the names that they are imported by."""

    packages: Sequence[str] = ()
    """Importing one of these and then forking gives each rank what its own import would have."""
    bystanders: Sequence[str] = ()
    """Each rank must import these itself, but they change nothing that another import reads. So
    warm start looks past them, instead of stopping."""
    observer: Path | None = None
    """A file with `install(observer)` for the template, to fill in `observer.after_fork`."""
    in_every_rank: Path | None = None
    """A file with `install(observer)` for all ranks, warm or cold, whatever their framework."""
    always_imports: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By package, the late imports that importing it always makes. They are preloaded even if
    ranks have to be forked before the package comes to them."""
    warning_signs: Mapping[str, str] = field(default_factory=dict)
    """Variables that a package looks up, and finds unset, just before it does something that no
    fork may follow, each with words for what that is. Ranks are forked at the look-up."""
    changers: Sequence[str] = ()
    """Patterns for the full names of the packages' functions that change variables or `sys.path`.
    A program that uses one makes its own late imports."""


@dataclass(frozen=True)
class NoOptions:
    pass


class Provider:
    """What all kinds have in common. Override only what you need."""

    group: ClassVar[str]
    name: str
    """Selects it: `accelerator=NAME`."""
    summary: str = ""
    """Its line in `launch list`."""
    options: type = NoOptions
    """A dataclass whose fields, all with defaults, become keys in this provider's section."""
    observer: Path | None = None
    """A file with `install(observer)` that is loaded in each rank's Python; stdlib only."""
    peer_errors: str | None = None
    """Matches an error that a rank gets because another one left."""
    timeout_errors: str | None = None
    """Matches an error that a rank gets because it waited too long for another."""
    mismatch_errors: str | None = None
    """Matches an error that a rank gets because another made a different call."""
    hardware_errors: str | None = None
    """Matches an error that shows a fault of the node's own hardware."""
    error_reasons: str | None = None
    """Its first group matches the line of a long message that says why, for the verdict."""

    def settings(self, config: Config) -> Any:
        """This provider's `options`, filled in from the config."""
        given, known = getattr(config, self.group).extra, schema.keys(self.options)
        return self.options(**{key: value for key, value in given.items() if key in known})

    def check(self, config: Config) -> None:
        """Raise LaunchError if this config cannot work. Runs before anything is started."""

    def cautions(self, config: Config) -> Iterable[str]:
        """What cannot work in this job: a line each for the console and for `launch plan`."""
        return ()

    def ports(self, config: Config, processes: int) -> int:
        """How many free TCP ports to hold on each node. They arrive in `Node.ports[self.name]`."""
        return 0

    def env(self, slot: Slot) -> dict[str, str]:
        """Variables for one rank. Must be pure: `launch plan` calls it too."""
        return {}

    def read_dump(self, path: Path) -> RankEvidence | None:
        """What a dump file says, or None if it is not yours. ValueError if it is unreadable."""
        return None

    def read_abort(self, stderr: str) -> Abort | None:
        """Why a rank was aborted, if the end of its stderr shows that a watchdog did it."""
        return None

    def advise(self, error: str) -> str | None:
        """What to do about a rank's error, given as its type and message, if you know it."""
        return None

    def examine(self, config: Config) -> Iterable[Finding]:
        """Findings for `launch doctor`."""
        return ()


class Accelerator(Provider):
    """Which devices a node has, and how a rank is told of its own."""

    group = "accelerator"
    unit: str = "device"
    """What one device is called in messages."""
    device_type: str = ""
    """The interface through which frameworks use these devices, by torch's name for it. It is
    `cuda` for AMD's GPUs too. Frameworks find it in `Slot.device_type`."""
    shared: bool = False
    """Ranks need no device of their own, as with CPUs. `accelerator=auto` tries these last."""

    def discover(self, config: Config, environ: Mapping[str, str]) -> Inventory:
        """The devices that this node may use, without opening any. Runs where the ranks will."""
        raise NotImplementedError

    def imagine(self, config: Config, environ: Mapping[str, str], count: int) -> Inventory:
        """What `discover` would find on a node with `count` devices, to plan without them."""
        return Inventory(tuple(Device(str(index)) for index in range(count)))

    def resource(self, config: Config) -> Resource:
        """How to ask a scheduler for these devices."""
        return Resource()

    def check_free(self, devices: tuple[Device, ...]) -> None:
        """Raise LaunchError if another process holds a device. Runs just before the job does."""

    def confine(self, ids: Sequence[str]) -> dict[str, str]:
        """Variables that hide all other devices, from a trial that shares the machine."""
        return {}

    def why_skip_tests(self, config: Config) -> str | None:
        """Why the pytest plugin should skip a test that has this config."""
        return None

    def check_health(self, config: Config, devices: tuple[Device, ...]) -> Iterable[Fault]:
        """What is wrong with the devices. Runs in a thread before each attempt, with no rank up."""
        return ()

    def usage(self, config: Config, devices: tuple[Device, ...]) -> Mapping[str, Usage]:
        """By the id of each device of which it is known. Runs in a thread, for `launch top`."""
        return {}


class Framework(Provider):
    """How ranks find each other, and what is observed inside them."""

    group = "framework"
    late_imports: ClassVar[Mapping[str, str]] = {}
    """Modules that the framework imports on first use, each with a pattern: warm start preloads
    the module if the program's source matches, and nothing in it could change what that reads."""

    def adapt(self, config: Config) -> Config:
        """Adjust the config to what is installed for `job.python`, before it is checked."""
        return config

    def installed_version(self, config: Config) -> str | None:
        """The version of the package with this framework's name, as the ranks' Python reports it.
        None if it has none, or if the command does not show which Python that is."""
        installed = ask_ranks_python(config.job, self.name)
        return installed.version if installed else None

    def detect(self, modules: frozenset[str]) -> bool:
        """Whether `framework=auto` uses this, given the top-level modules the script imports."""
        return False


class StoreType(Provider):
    """Where ranks meet. Its name is also its URL scheme."""

    group = "store"

    def url(self, slot: Slot) -> str:
        """`LAUNCH_STORE` for a rank; torch's `init_process_group()` is pointed at it. Each attempt
        must get an empty store."""
        raise NotImplementedError

    def connect(self, url: str, timeout: float) -> Store:
        """Open such a URL for `launcher.store.connect`."""
        raise NotImplementedError

    def clean_up(self, url: str) -> None:
        """Remove what an attempt left behind. Runs on every node, after its ranks have ended."""


class Listener(Provider):
    """Hears a job's events, as `launch_event` does. Its `options` are a section of the config of
    their own, which has its `name`."""

    group = "listener"

    def settings(self, config: Config) -> Any:
        return self.options(**config.listeners.get(self.name, {}))

    def hear(self, config: Config, event: Mapping[str, Any]) -> None:
        raise NotImplementedError


class Backend(Provider):
    """Where agents run. A backend runs `job.agent_command` once on each node, or gives a `Route`
    to each.

    `launch` calls `stage_code` for each job, then `render_request` and `submit_request` for all of
    them together. By default those two call `describe` and `submit`, which is all that a backend
    needs if it takes one job at a time.
    """

    group = "backend"
    remote: bool = False
    """Agents run on other machines. Devices are not looked for here, and the job outlives this
    terminal. They see the run directory, unless the backend's submissions have `routes`."""
    node_keys: Sequence[str] = ()
    """Those of its `options` that a role may set for its own nodes. See `Job.kinds_of_node`."""

    def complete(self, config: Config, given: frozenset[str]) -> Config:
        """Fill in what follows from this backend's keys. `given` holds those that the user set."""
        return config

    def code_limit(self, config: Config) -> float | None:
        """For a backend that uses `shipping`: how many megabytes of code it may send. Paths and
        interpreters are then checked on the nodes. With 0, only `launch` itself is sent."""
        return None

    def fetch_limit(self, config: Config) -> int | None:
        """For a backend with routes: how many bytes of the job's own files are fetched when it
        ends, without `launch pull`. None means all."""
        return 5 * 10**9

    def stage_code(self, job: Job) -> Job:
        """Put the job's code where the nodes can run it. Returns the job as they should see it,
        with another `job.cwd` for instance. Its `run_dir` exists, and must stay the same."""
        return job

    def render_request(self, jobs: Sequence[Job]) -> Request:
        """The exact request for these jobs. It must change nothing: `launch plan` calls it too."""
        return Request(tuple(jobs), "\n".join(filter(None, map(self.describe, jobs))) or None)

    def foresee(self, request: Request) -> Sequence[Mapping[str, Any]]:
        """For each job of a request that is about to be made, a handle by which `attach` could
        find it. These are stored first, so that a client which is killed leaves no orphan."""
        return ()

    def submit_request(self, request: Request) -> Iterable[Submission]:
        """Make that request, and give a submission for each of its jobs, in order."""
        earlier: list[Submission] = []
        for job in request.jobs:
            earlier.append(self.submit(job, list(earlier)))
            yield earlier[-1]

    def queues(self, job: Job) -> bool:
        """Whether a sweep's jobs are all submitted at once, rather than one after another."""
        return self.remote

    def describe(self, job: Job) -> str | None:
        """The exact request that `submit` would make."""
        return None

    def submit(self, job: Job, earlier: list[Submission]) -> Submission:
        """Start or queue the job. `earlier` holds the jobs before it in the same sweep."""
        raise NotImplementedError

    def attach(self, handle: Mapping[str, Any]) -> Submission | None:
        """Find a job again from its `Submission.handle`, or from the one that `foresee` gave. It
        contacts nobody. It is only given handles that this user's own `launch` has stored."""
        return None

    def place(self, job: Job, environ: Mapping[str, str]) -> Placement:
        """Called in the agent: what the scheduler says about this node."""
        return job.placement or Placement()

    def interruption(self, job: Job, warning: bool) -> Interruption | None:
        """Called in the agent after a signal, or a `warning` request: why the job is being
        stopped. None means that someone cancelled it."""
        return None
