"""Run a job: gather nodes, start an attempt, end it, and decide what comes next."""

import asyncio
import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable
from typing import Any

from launcher.coordinator import restarts
from launcher.coordinator.channel import Message
from launcher.coordinator.listeners import Listeners
from launcher.coordinator.members import Member, Members, host_lost, tick_interval
from launcher.coordinator.watch import Watch
from launcher.diagnosis import render
from launcher.diagnosis.verdict import circumstance
from launcher.model import records
from launcher.model.evidence import Cause, RankEvidence
from launcher.model.job import Job, Placement
from launcher.model.plan import Layout
from launcher.model.report import make_report
from launcher.registry import installed
from launcher.runs.directory import RunDir, write_json
from launcher.store.server import StoreServer
from launcher.worker.debug import swallow


class Coordinator:
    def __init__(self, job: Job, placement: Placement, secret: str, store_host: str) -> None:
        self.job, self.config, self.placement = job, job.config, placement
        self.store_host = store_host
        self.run_dir = RunDir(job.run_dir)
        self.members = Members(job, secret, self._heard, self.emit)
        self.listeners = Listeners(installed(), lambda text: self.emit("notice", message=text))
        self.elastic = self.config.topology.min_nodes < self.config.topology.max_nodes
        self.attempts = max(self.run_dir.attempts(), default=-1) + 1  # a requeued job goes on
        self.clock = 0.0
        """Seconds that the job has run, without those spent suspended or in a debugger."""
        self.started_at: float | None = None
        self.interruption: Message | None = None
        self.problem: str | None = None
        self.layout: Layout | None = None
        self.dumps_wanted: list[str] = []
        self.questions = 0
        self.notes: list[str] = []
        self.noticed: set[str] = set()
        self.final: list[RankEvidence] = []

    def emit(self, event: str, /, **fields: Any) -> None:
        line = {"time": time.time(), "event": event, "run_id": self.job.run_id, **fields}
        for member in self.members.present:
            if member.scribe:
                member.channel.send("event", event=line)
        self.listeners.hear(line)

    def broadcast(self, kind: str, **fields: object) -> None:
        for member in self.members.present:
            member.channel.send(kind, **fields)

    def next_question(self) -> int:
        self.questions += 1
        return self.questions

    def keep_evidence(self, attempt: int, evidence: list[RankEvidence]) -> None:
        with swallow(OSError):
            path = self.run_dir.attempt(attempt) / "evidence.json"
            write_json(path, {"ranks": records.dump(evidence)})

    async def until(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        async def wait() -> None:
            while not done():
                self.members.changed.clear()
                await self.members.changed.wait()

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wait(), timeout)
        return bool(done())

    # What the agents say.

    def _heard(self, member: Member, message: Message) -> None:
        kind = message.pop("type")
        if kind == "pulse":
            member.pulse = message
        elif kind in ("failed", "finished"):
            setattr(member, kind, True)
        elif kind == "evidence":
            member.answer = message["id"], [records.load(RankEvidence, r) for r in message["ranks"]]
        elif kind == "ended":
            member.ended = [records.load(RankEvidence, rank) for rank in message["ranks"]]
            self.notes += message["notes"]
        elif kind == "event":
            self.emit(message.pop("event"), host=member.node.host, **message)
        elif kind == "notice":
            self._notice(member, message["message"], message.get("in_report", True))
        elif kind == "problem":
            self.problem = str(message["message"])
        elif kind == "debugger":
            self._debugger(member, message["rank"], message["state"])
        elif kind == "interrupt":
            lost = message["kind"] == "node_lost"
            if message["alone"] and (self.elastic or lost) and not member.is_host:
                member.leaving = True
                cause = circumstance(message["kind"], message["summary"], "", message["exit_code"])
                member.channel.send("dismissed", cause=records.dump(cause))
            else:
                self._interrupt(message)
        elif kind == "dump":
            self.dumps_wanted.append(message["id"])
        elif kind in ("kill", "signal"):
            self.broadcast(kind, **message)

    def _notice(self, member: Member, text: str, in_report: bool) -> None:
        """Say it once, however many ranks, nodes and attempts have the same to say."""
        if text not in self.noticed:
            self.noticed.add(text)
            self.emit("notice", message=text, host=member.node.host)
            if in_report:
                self.notes.append(text)

    def _interrupt(self, why: Message) -> None:
        if self.interruption is None:
            self.interruption = why
            grace = f"ranks get SIG{why['signal']} and {self.config.timeouts.shutdown:g} s"
            again = "; Ctrl-C again kills them" * (why["signal"] == "INT")
            self.emit("stopping", message=f"{why['summary']}: {grace}{again}")
        elif why["kind"] == "cancelled" and not why.get("alone"):
            self.interruption["requeue"] = False

    def _debugger(self, member: Member, rank: int, state: str) -> None:
        member.pulse = {"paused": True}  # until its next pulse says otherwise
        if state != "waiting":
            text = (
                f"rank {rank} is in the debugger; timeouts are paused"
                if state == "active"
                else None
            )
            self.emit("debugger", rank=rank, state=state, message=text)
        if state == "quit":
            summary = f"the debugger on rank {rank} was quit, or had no input"
            self._interrupt(
                {"kind": "cancelled", "summary": summary, "signal": "TERM", "exit_code": 1}
            )

    async def _keep_time(self) -> None:
        """One clock for all nodes. It counts ticks, so it stands still while we are suspended."""
        limits, interval = self.config.timeouts, tick_interval(self.config)
        watching = bool(limits.stall or limits.hang or limits.silence)
        while True:
            before = time.monotonic()
            await asyncio.sleep(interval)
            passed = min(time.monotonic() - before, 2 * interval)
            self.members.age(interval)
            if any(member.pulse.get("paused") for member in self.members.present):
                passed = 0
            self.clock += passed
            self.broadcast("tick", seconds=passed, watching=watching, now=time.monotonic())
            if (
                limits.job
                and self.started_at is not None
                and self.clock - self.started_at >= limits.job
            ):
                summary = f"the job ran for timeouts.job ({limits.job:g} s)"
                self._interrupt(
                    {"kind": "timeout", "summary": summary, "signal": "TERM", "exit_code": 124}
                )
            self.members.changed.set()

    # The life of the job.

    async def run(self, server: StoreServer) -> None:
        timer = asyncio.ensure_future(self._keep_time())
        try:
            await self.members.host_arrived.wait()
            cause = await self._attempts(server)
            report = make_report(cause, self.attempts, self.job.run_id, self.final, self.notes)
            if self.interruption and self.interruption.get("requeue"):
                report = dataclasses.replace(report, state="requeued")
            text = None if report.final or not cause else f"{cause.summary}; the job is requeued"
            self.emit("finished", state=report.state, exit_code=report.exit_code, message=text)
            await self.listeners.close()
            self.broadcast("report", report=records.dump(report))
            await self.members.close()
        finally:
            timer.cancel()

    async def _attempts(self, server: StoreServer) -> Cause | None:
        failures: list[restarts.Failure] = []
        cause: Cause | None = None
        while True:
            if not await self._gather(first=self.started_at is None):
                return self._interrupted([]) or self._not_gathered(cause)
            began = self.clock
            watch = self._start(server)
            cause = await watch.outcome()
            by_interruption = cause is None and not watch.growing and self.interruption
            await self._stop(watch)
            if by_interruption:
                cause = self._interrupted(watch.evidence)
            elif cause:
                cause = watch.reconsider(cause, self.final)
            if cause:
                self.keep_evidence(watch.layout.attempt, watch.evidence or self.final)
            ended = {"attempt": watch.layout.attempt, "cause": records.dump(cause)}
            if watch.growing:
                self.emit("attempt_ended", **ended, message="a node has joined; restarting with it")
                continue
            if cause is None or self.interruption or self.problem:
                self.emit("attempt_ended", **ended)
                return cause
            next_step = "going on with the nodes that are left"
            why_not = None
            if cause.kind != "node_lost" or not self.elastic:
                joined = any(rank.joined for rank in watch.evidence)
                early = not joined and self.clock - began < restarts.EARLY
                failures.append(restarts.Failure(cause, early))
                why_not = restarts.refusal(self.config.restart, failures)
                next_step = f"restart {len(failures)} of {self.config.restart.max}"
            short = len(self.members.present) < self.config.topology.min_nodes
            if why_not is None and short and self.placement.nodes:
                why_not = "not restarted: the scheduler gives a running job no other node"
            if why_not is not None:
                self.notes += filter(None, [why_not])
                self.emit("attempt_ended", **ended)
                return cause
            head = f"attempt {watch.layout.attempt} failed ({cause.kind}); {next_step}"
            lines = render.explain(dataclasses.replace(cause, advice=""), stacks=0)
            self.emit("attempt_ended", **ended, message="\n".join([head, *lines]))

    def _interrupted(self, evidence: list[RankEvidence]) -> Cause | None:
        if not (why := self.interruption):
            return None
        if why["kind"] == "node_lost" and why.get("alone"):
            return host_lost(self.layout)
        advice = "Allow it more time, or have it resume from a checkpoint." * (
            why["kind"] == "timeout"
        )
        return circumstance(why["kind"], why["summary"], advice, why["exit_code"], evidence)

    def _not_gathered(self, last: Cause | None) -> Cause:
        if self.problem:
            return circumstance("start_failed", self.problem, "", 2)
        waited = (
            f"after timeouts.init ({self.config.timeouts.init:g} s), {self.members.roll_call()}"
        )
        if last:
            self.notes.append(f"not restarted for want of nodes: {waited}")
            return last
        advice = "Check that the missing nodes were started, and can reach store.endpoint."
        return circumstance("start_failed", f"not all nodes came: {waited}", advice, 1)

    async def _gather(self, first: bool) -> bool:
        topology, limits, present = self.config.topology, self.config.timeouts, self.members.present
        wanted = min(topology.max_nodes, self.placement.nodes or topology.max_nodes)
        began, enough_since, said, said_at = self.clock, None, "", self.clock
        while True:
            self.members.changed.clear()
            for member in present:
                if member.hello.get("problem"):
                    self.problem = str(member.hello["problem"])
            if self.interruption or (self.problem and (len(present) >= wanted or self.clock > 5)):
                return False
            count = sum(not member.leaving for member in present)
            if count == len(present) >= topology.min_nodes and not self.problem:
                enough_since = self.clock if enough_since is None else enough_since
                if count >= wanted or not first or self.clock - enough_since >= limits.settle:
                    return True
            elif self.clock - began >= limits.init:
                return False
            elif count < topology.min_nodes:
                enough_since, roll = None, self.members.roll_call()
                if self.clock - said_at >= (60 if roll == said else 0.9):
                    said, said_at = roll, self.clock
                    self.emit("waiting", message=f"waiting for nodes; {roll}")
            await self.members.changed.wait()

    def _start(self, server: StoreServer) -> Watch:
        server.reset()
        members = self.members.line_up()
        nodes = self.members.addressed(members)
        host = next(node for node, member in zip(nodes, members, strict=True) if member.is_host)
        port = server.listener.getsockname()[1]
        layout = self.layout = Layout(
            self.job.run_id, self.attempts, nodes, self.store_host or host.address, port, host.id
        )
        self.attempts += 1
        self.started_at = self.clock if self.started_at is None else self.started_at
        summary = [{"id": n.id, "host": n.host, "processes": n.processes} for n in nodes]
        size = sum(node.processes for node in nodes)
        text = f"attempt {layout.attempt}: {size} ranks on {len(nodes)} nodes"
        many = self.config.topology.max_nodes > 1
        self.emit(
            "attempt_started", attempt=layout.attempt, nodes=summary, message=text if many else None
        )
        described = records.dump(layout)
        for member in members:
            member.failed, member.finished, member.ended, member.pulse = False, False, None, {}
            member.channel.send("start", layout=described, now=time.monotonic())
        return Watch(self, layout, members)

    async def _stop(self, watch: Watch) -> None:
        name = self.interruption["signal"] if self.interruption else "TERM"
        for member in watch.members:
            member.channel.send("stop", signal=signal.Signals[f"SIG{name}"])
        await self.until(lambda: all(m.lost or m.ended is not None for m in watch.members))
        known = {rank.rank: rank for member in watch.members for rank in member.ended or ()}
        hosts = [node.host for node in watch.layout.nodes for _ in range(node.processes)]
        self.final = [known.get(n) or RankEvidence(n, host) for n, host in enumerate(hosts)]
