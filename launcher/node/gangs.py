"""The gangs that have ranks on this node. A job without roles has one, whose name is empty."""

import asyncio
import dataclasses
import gc
import os
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import psutil

from launcher.errors import LaunchError
from launcher.model import gangs
from launcher.model import messages as m
from launcher.model.evidence import RankEvidence
from launcher.model.job import Job
from launcher.model.packed import PackedEvidence
from launcher.model.plan import Layout, Plan
from launcher.node.files.record import JobFiles
from launcher.node.inspect.annotate import Annotator
from launcher.node.inspect.views import Viewer
from launcher.node.peers.tasks import TaskGroup
from launcher.node.ranks import tree
from launcher.node.ranks.attempt import LocalAttempt, Surroundings
from launcher.node.ranks.rank import Rank
from launcher.node.ranks.stopping import Stopper
from launcher.node.warm.template import Template
from launcher.planning.plan import build_plan
from launcher.registry import installed
from launcher.runs.directory import RunDir

if TYPE_CHECKING:
    from launcher.node.ranks.readiness import Probe

_Step = Callable[[], Awaitable[None]]


@dataclass
class LocalGang:
    """For one attempt."""

    attempt: LocalAttempt
    viewer: Viewer
    reading: m.Reading | None = None
    probe: "Probe | None" = None
    probing: asyncio.Task[None] | None = None
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)


class Gangs:
    def __init__(self, node: str, agent: Surroundings, files: JobFiles) -> None:
        self.node, self.agent, self.files, self.registry = node, agent, files, installed()
        self.running: dict[str, LocalGang] = {}
        self.templates: dict[str, Template] = {}
        """They outlive attempts."""
        self.endings: dict[str, list[RankEvidence]] = {}
        """Of each gang's latest attempt, once that has ended."""
        self.cannot_start = ""
        """Why no ranks must be started here."""

    def attempts(self) -> list[LocalAttempt]:
        return [gang.attempt for gang in self.running.values()]

    def ranks(self) -> list[Rank]:
        """Any thread may call this."""
        return [rank for gang in list(self.running.values()) for rank in gang.attempt.ranks]

    # Starting.

    def start(
        self, job: Job, layout: Layout, first: Callable[[Plan], Awaitable[None]], tasks: TaskGroup
    ) -> None:
        """`job` is the gang's own. `first` is awaited before anything of it is run."""
        index, name = [node.id for node in layout.nodes].index(self.node), layout.gang
        next_one = dataclasses.replace(layout, attempt=layout.attempt + 1)
        try:
            if self.cannot_start:
                raise LaunchError(self.cannot_start)
            plan = build_plan(job, layout, self.registry, os.environ, index)
            later = build_plan(job, next_one, self.registry, os.environ, index)
        except LaunchError as error:
            return self.agent.tell(m.CannotPlan(layout.attempt, str(error), gang=name))
        self.files.prepare(layout, lambda: build_plan(job, layout, self.registry, os.environ))
        node, dumps = (
            layout.nodes[index],
            RunDir(job.run_dir).attempt(layout.attempt, name) / "dumps",
        )
        providers = self.registry.in_ranks(job.config, node.accelerator, job.frameworks)
        annotate = Annotator(providers, node.host, job, plan, dumps)
        if name not in self.templates:
            self.templates[name] = Template(self.agent.children, job, self.registry)
        template = self.templates[name]
        attempt = LocalAttempt(job, layout, plan, annotate, self.agent, template, self.processes_of)
        self.running[name] = gang = LocalGang(attempt, Viewer(attempt, node))
        self.endings.pop(name, None)

        async def start() -> None:
            await first(plan)
            await attempt.start(later)
            if job.role and index == 0 and (job.role.service or job.role.ready.has_a_probe):
                from launcher.node.ranks.readiness import Probe  # which other jobs need not load

                gang.probe = Probe(job.role.ready, attempt, layout)
                gang.probing = tasks.create_task(_tell_when_ready(gang.probe))

        attempt.starting = tasks.create_task(start())
        gc.collect()  # the last attempt

    # While they run.

    def processes_of(self, attempt: LocalAttempt | None) -> list[psutil.Process]:
        """Those of all gangs, if no `attempt` is given."""
        found = tree.descendants(
            [pid or 0 for each in self.templates.values() for pid in (each.pid, each.scanner)]
        )
        found = [each for each in found if each not in self.agent.children.abandoned]
        if attempt is None or not attempt.plan.gang:
            return found
        role, replica = gangs.role_and_replica(attempt.plan.gang)
        marks = {"LAUNCH_ROLE": role, "LAUNCH_REPLICA": str(replica)}
        return tree.family(found, marks, {rank.pid for rank in attempt.ranks if rank.pid})

    def tick(self, seconds: float) -> None:
        for gang in self.running.values():
            if (reading := gang.attempt.tick(seconds)) != gang.reading:
                gang.reading = reading
                gang.attempt.tell(reading)

    async def look(self, order: m.Look) -> m.Seen:
        asked = [g for name, g in self.running.items() if not order.seconds or name == order.gang]
        parts = await asyncio.gather(*(gang.viewer.look(order) for gang in asked))
        views = tuple(view for part in parts for view in part.views)
        return m.Seen(order, views, tuple(each for part in parts for each in part.profiles))

    async def collect(self, order: m.Collect) -> None:
        found = []
        if gang := self.running.get(order.gang):
            found = await gang.attempt.evidence(order, self.agent.clock_offset())
        packed = PackedEvidence.of(found, order.in_full)
        self.agent.tell(m.Evidence(order.attempt, order.question, packed, gang=order.gang))

    # Ending.

    async def stop(
        self,
        gang: LocalGang,
        order: m.Stop,
        before: _Step | None = None,
        after: _Step | None = None,
    ) -> m.RanksEnded:
        """`before` is awaited before its ranks are signalled, and `after` once they are gone."""
        attempt, name = gang.attempt, gang.attempt.plan.gang
        if order.grace < attempt.config.timeouts.shutdown:
            attempt.stopper.allow_only(order.grace)
        if order.request:
            await attempt.note_where_ranks_are()
        if before:
            await before()
        was_not_ready = gang.probing is not None and gang.probing.cancel()
        running = [rank for rank in attempt.ranks if rank.running and not rank.has_raised]
        await attempt.stop(
            signal.Signals[f"SIG{order.request.signal if order.request else 'TERM'}"]
        )
        has_succeeded = all(rank.exit_code == 0 for rank in attempt.ranks)
        if gang.probe and was_not_ready and has_succeeded and not attempt.is_a_service:
            await _tell_when_ready(gang.probe, only_once=True)  # it may have done that last
        found = self.endings[name] = await attempt.endings(self.agent.clock_offset())
        if after:
            await after()
        notes = await attempt.close()
        if attempt.is_a_service and not attempt.stopper.kill_now:
            notes += _rough_endings(name, running)
        del self.running[name]
        gang.has_ended.set()
        if url := attempt.plan.ranks[0].env.get("LAUNCH_STORE"):
            store = self.registry.store(attempt.config.store.name)
            self.agent.disk.submit(lambda: store.clean_up(url))
        packed = PackedEvidence.of(found, order.in_full)
        return m.RanksEnded(attempt.number, packed, tuple(notes), gang=name)

    async def end_the_rest(self, grace: float) -> None:
        """Once every gang is being stopped: wait for that, and end what belonged to none."""
        for gang in list(self.running.values()):
            await gang.has_ended.wait()
        agent = self.agent
        stopper = Stopper(
            [], agent.children, lambda: self.processes_of(None), lambda _: False, grace, agent.tell
        )
        stopper.cancel()
        await stopper.stop(signal.SIGTERM)

    def close_templates(self) -> None:
        for template in self.templates.values():
            template.close_and_wait()


async def _tell_when_ready(probe: "Probe", only_once: bool = False) -> None:
    attempt = probe.attempt
    try:
        if only_once and not await probe.holds():
            return
        if not only_once:
            await probe.wait()
    except OSError as error:
        problem = f"ready.command cannot be run: {probe.ready.command[0]}: {error.strerror}"
        attempt.tell(m.CannotPlan(attempt.number, problem))
    else:
        attempt.tell(m.GangReady(attempt.number))


def _rough_endings(gang: str, stopped: list[Rank]) -> list[str]:
    """Notes about a service that has not taken its stop well."""
    rough = {rank.exit_code for rank in stopped} - {0, None, -signal.SIGTERM, 128 + signal.SIGTERM}
    return [
        f"{gang} was killed, since it had not ended within timeouts.shutdown of being stopped"
        if code == -signal.SIGKILL
        else f"{gang} exited with code {code} as it was being stopped"
        for code in rough
    ]
