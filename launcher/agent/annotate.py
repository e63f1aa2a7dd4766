"""Add what only the rank's own node knows to its evidence: source lines, plugins' readings."""

import dataclasses
import linecache
import os
import re
import signal
from collections.abc import Sequence
from pathlib import Path

from launcher.diagnosis import dumps, pytext
from launcher.hookspecs import Provider
from launcher.model.evidence import Error, Frame, RankEvidence
from launcher.model.report import signal_name


class Annotator:
    def __init__(self, providers: Sequence[Provider], host: str, cwd: str, dump_dir: Path) -> None:
        self.providers, self.host, self.cwd, self.dump_dir = providers, host, cwd, dump_dir
        self.patterns = [
            (blame, re.compile(pattern))
            for blame in ("mismatch", "timeout", "peer")
            for provider in providers
            if (pattern := getattr(provider, f"{blame}_errors"))
        ]
        linecache.checkcache()

    def blame(self, text: str) -> tuple[str, str]:
        """Whose fault the text says it is, and the line that says so."""
        for blame, pattern in self.patterns:
            if match := pattern.search(text):
                return blame, text[text.rfind("\n", 0, match.start()) + 1 :].partition("\n")[0]
        return "own", ""

    def frames(self, frames: Sequence[Frame]) -> tuple[Frame, ...]:
        def source(frame: Frame) -> str:
            return linecache.getline(os.path.join(self.cwd, frame.file), frame.line).strip()[:200]

        return tuple(dataclasses.replace(frame, source=source(frame)) for frame in frames)

    def error(self, error: Error, offset: float) -> Error:
        blame, _ = self.blame("\n".join([f"{error.type}: {error.message}", *error.causes]))
        error = pytext.with_origin(error)
        frames = self.frames(error.frames)
        return dataclasses.replace(error, blame=blame, frames=frames, time=error.time + offset)

    def __call__(self, rank: RankEvidence, offset: float) -> RankEvidence:
        """`offset` turns this node's clock into the coordinator's."""
        if rank.error and rank.error.traceback.endswith(f"runpy._Error: {rank.error.message}\n"):
            no_such_module = rank.error.message
            rank = dataclasses.replace(rank, start_error=no_such_module, error=None, exit_stack=())
        error, code = rank.error and self.error(rank.error, offset), rank.exit_code
        stack, operations = rank.stack, rank.operations
        # A watchdog or a coordination service ends a rank from C++, and only stderr says why.
        aborted = code in (-signal.SIGABRT, 128 + signal.SIGABRT)
        if error is None and (aborted or (code == 1 and not rank.exit_stack)):
            blame, line = self.blame(rank.stderr)
            if blame != "own" and code:
                name = signal_name(-code) if code < 0 else f"exit code {code}"
                when = (rank.ended_at or 0) + offset
                error = Error(name, line.strip(), self.frames(stack), time=when, blame=blame)
        if code and not operations:
            own = re.compile(rf"(?<!\d){rank.rank}(\D*)$")
            files = [path for path in self.dump_dir.glob("*") if own.search(path.name)]
            if dumped := dumps.read(files, self.providers)[0].get(rank.rank):
                stack, operations = stack or dumped.stack, dumped.operations
        return dataclasses.replace(
            rank,
            host=self.host,
            error=error,
            handling=tuple(self.error(each, offset) for each in rank.handling),
            last_failure=rank.last_failure and self.error(rank.last_failure, offset),
            stack=self.frames(stack),
            exit_stack=self.frames(rank.exit_stack),
            operations=operations,
            ended_at=None if rank.ended_at is None else rank.ended_at + offset,
            left_at=None if rank.left_at is None else rank.left_at + offset,
            stderr="\n".join(line[:300] for line in rank.stderr.splitlines()[-8:]),
        )
