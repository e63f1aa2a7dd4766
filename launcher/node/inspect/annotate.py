"""Add what only the rank's own node knows to its evidence: source lines, plugins' readings."""

import dataclasses
import linecache
import os
import re
import shutil
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from launcher.diagnosis import dumps, messages, missing, pytext
from launcher.hookspecs import Provider
from launcher.model.evidence import Abort, Error, Frame, Operation, RankEvidence, Thread
from launcher.model.job import Job
from launcher.model.plan import Plan
from launcher.model.program import RECORD
from launcher.model.report import signal_name
from launcher.registry import installed
from launcher.worker.call import cells_in

_ABORTED = (-signal.SIGABRT, 128 + signal.SIGABRT)
_CLOCK_SLACK = 3
_LAST_LINES = 40


class Annotator:
    def __init__(
        self, providers: Sequence[Provider], host: str, job: Job, plan: Plan, dump_dir: Path
    ) -> None:
        self.providers, self.host, self.cwd, self.dump_dir = providers, host, plan.cwd, dump_dir
        is_remote = installed().backend(plan.backend).remote
        python = plan.python and shutil.which(plan.python, path=plan.ranks[0].env.get("PATH"))
        self.setting = missing.Setting(
            plan.cwd,
            python or plan.python,
            is_remote,
            job.shipment,
            job.code_prefix,
            os.path.exists,
        )
        self.patterns = [
            (blame, re.compile(pattern))
            for blame in ("mismatch", "timeout", "peer")
            for provider in providers
            if (pattern := getattr(provider, f"{blame}_errors"))
        ]
        self.hardware = [re.compile(p.hardware_errors) for p in providers if p.hardware_errors]
        self.reasons = [re.compile(p.error_reasons) for p in providers if p.error_reasons]
        self.cells = cells_in(os.path.join(job.run_dir, RECORD, "call"))
        linecache.checkcache()

    def blame(self, text: str) -> tuple[str, str]:
        """Whose fault the text says it is, and the line that says so."""
        for blame, pattern in self.patterns:
            if match := pattern.search(text):
                return blame, text[text.rfind("\n", 0, match.start()) + 1 :].partition("\n")[0]
        return "own", ""

    def source(self, file: str, line: int) -> str:
        if file in self.cells:
            return "".join(self.cells[file][line - 1 : line]).strip()[:200]
        return linecache.getline(os.path.join(self.cwd, file), line).strip()[:200] if file else ""

    def frames(self, frames: Sequence[Frame]) -> tuple[Frame, ...]:
        return tuple(dataclasses.replace(f, source=self.source(f.file, f.line)) for f in frames)

    def operations(self, made: Sequence[Operation]) -> tuple[Operation, ...]:
        def with_source(operation: Operation) -> Operation:
            file, _, line = operation.site.rpartition(":")
            if not line.isdecimal():
                return operation
            return dataclasses.replace(operation, source=self.source(file, int(line)))

        return tuple(map(with_source, made))

    def error(self, error: Error, rank: int, offset: float) -> Error:
        text = "\n".join([f"{error.type}: {error.message}", *error.causes])
        text = messages.without_colours(text)
        blame, _ = self.blame(text)
        if (raisers := pytext.relayed_from(error)) and rank not in raisers:
            blame = "peer"
        error = pytext.with_origin(error)
        frames = self.frames(error.frames)
        is_hardware = blame == "own" and any(pattern.search(text) for pattern in self.hardware)
        advice = (provider.advise(text) for provider in self.providers)
        return dataclasses.replace(
            error,
            blame=blame,
            frames=frames,
            time=error.time + offset,
            is_hardware=is_hardware,
            reason=self.reason(error.origin or error.message),
            advice=next(filter(None, advice), ""),
        )

    def reason(self, message: str) -> str:
        found = (pattern.search(messages.without_colours(message)) for pattern in self.reasons)
        return next((match[1].strip() for match in found if match), "")

    def thread(self, thread: Thread, rank: int, offset: float) -> Thread:
        error = thread.error and self.error(thread.error, rank, offset)
        return dataclasses.replace(thread, stack=self.frames(thread.stack), error=error)

    def abort(self, code: int | None, stderr: str) -> Abort | None:
        readings = (provider.read_abort(stderr) for provider in self.providers)
        return next(filter(None, readings), None) if code in _ABORTED else None

    def last_words(self, rank: RankEvidence, abort: Abort | None, offset: float) -> Error | None:
        """Only stderr says why a watchdog or a coordination service has ended a rank from C++, or
        that a program has chosen its exit code after a device gave up waiting for another rank."""
        code = rank.exit_code
        if not code or (code < 0 and code not in _ABORTED):
            return None
        is_chosen = code not in _ABORTED and bool(rank.exit_stack)
        said = "\n".join(rank.stderr.splitlines()[-_LAST_LINES:]) if is_chosen else rank.stderr
        blame, line = (abort.blame, abort.message) if abort else self.blame(said)
        if blame == "own" or (is_chosen and (blame != "timeout" or rank.last_failure)):
            return None
        name = signal_name(-code) if code < 0 else f"exit code {code}"
        when = (rank.ended_at or 0) + offset
        return Error(name, line.strip(), self.frames(rank.stack), time=when, blame=blame)

    def dumped(self, rank: RankEvidence) -> RankEvidence | None:
        """What a dead rank's dumps say, leaving out any from before it last made progress."""
        own = re.compile(rf"(?<!\d){rank.rank}(\D*)$")
        files = [path for path in self.dump_dir.glob("*") if own.search(path.name)]
        not_before = time.time() - rank.quiet - _CLOCK_SLACK
        return dumps.read(files, self.providers, not_before)[0].get(rank.rank)

    def __call__(self, rank: RankEvidence, offset: float) -> RankEvidence:
        """`offset` turns this node's clock into the coordinator's."""
        if rank.error and rank.error.traceback.endswith(f"runpy._Error: {rank.error.message}\n"):
            no_such_module = rank.error.message
            rank = dataclasses.replace(rank, start_error=no_such_module, error=None, exit_stack=())
        number, abort = rank.rank, self.abort(rank.exit_code, rank.stderr)
        error = self.error(rank.error, number, offset) if rank.error else None
        error = error or self.last_words(rank, abort, offset)
        stack, operations = rank.stack, rank.operations
        if rank.exit_code and not operations and (dumped := self.dumped(rank)):
            stack, operations = stack or dumped.stack, _with_sites(dumped.operations, rank.calls)
        return dataclasses.replace(
            rank,
            host=self.host,
            error=error,
            handling=tuple(self.error(each, number, offset) for each in rank.handling),
            last_failure=rank.last_failure and self.error(rank.last_failure, number, offset),
            abort=abort,
            lacks=missing.advice(rank, self.setting),
            threads=tuple(self.thread(each, number, offset) for each in rank.threads),
            spawned=tuple(self(each, offset) for each in rank.spawned),
            writing=tuple(dataclasses.replace(w, seen_at=w.seen_at + offset) for w in rank.writing),
            stack=self.frames(stack),
            exit_stack=self.frames(rank.exit_stack),
            operations=self.operations(operations),
            calls=self.operations(rank.calls),
            ended_at=None if rank.ended_at is None else rank.ended_at + offset,
            left_at=None if rank.left_at is None else rank.left_at + offset,
            stderr="\n".join(line[:300] for line in rank.stderr.splitlines()[-8:]),
        )


def _with_sites(dumped: Sequence[Operation], calls: Sequence[Operation]) -> tuple[Operation, ...]:
    """A dump that a watchdog writes has no lines. The rank's log of calls has them."""
    made = {(call.group, call.seq, call.name, call.size): call for call in calls if call.seq}
    found = []
    for each in dumped:
        call = made.get((each.group, each.seq, each.name, each.size))
        if call and not each.site:
            each = dataclasses.replace(each, site=call.site, callers=call.callers)
        found.append(each)
    return tuple(found)
