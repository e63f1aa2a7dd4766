"""Keep one job's ranks alive from test to test, and replace them when a test goes wrong."""

import json
import os
import re
import select
import shutil
import socket
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from launcher import embedded
from launcher.client import looking
from launcher.config.interpolate import escape
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.model.job import Job
from launcher.model.schema import Program
from launcher.planning.prepare import imports, preview
from launcher.planning.survey import Shortage
from launcher.registry import installed
from launcher.runs.directory import STREAMS
from launcher.worker.ranges import named

_TO_START = 600
_FOR_THE_OTHERS = 0.5  # once a rank has failed or skipped, the rest may never finish
_MAIN = "import pytest\n{imports}from launcher.testing.ranks import main\nmain({settings!r})\n"


@dataclass(frozen=True)
class Outcome:
    state: str
    """passed, failed, skipped or xfailed."""
    text: str = ""
    report: dict[str, Any] | None = None
    """pytest's own, from the rank that decided the outcome."""
    ranks: tuple[int, ...] = ()
    output: list[tuple[str, str]] = field(default_factory=list)
    message: str = ""
    """`text` without the source code, which holds the very pattern that `raises` looks for."""


@dataclass(frozen=True)
class _Request:
    processes: int | None = None
    framework: str | None = None
    recipe: str | None = None
    overrides: Sequence[str] = ()
    timeout: float = 300
    raises: str | None = None


class Pools:
    def __init__(self, arguments: list[str], cwd: str, files: set[str]) -> None:
        """The ranks' pytest gets the same `arguments`, and collects only `files`."""
        self.settings = {"arguments": arguments, "files": sorted(files)}
        self.cwd = cwd
        self.scratch = tempfile.mkdtemp(prefix="launch-")
        self.pool: _Pool | None = None
        self.key: object = None
        self.keep_logs = False

    def run(
        self,
        test: list[str],
        follows: list[str] | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Outcome:
        try:
            request = _Request(*args, **kwargs)
        except TypeError as error:
            known = ", ".join(_Request.__dataclass_fields__)
            return Outcome("failed", f"{str(error).partition('() ')[2]}; the marker takes {known}")
        try:
            outcome = self._pool_for(request, test[0]).run(test, follows, request.timeout)
        except Shortage as shortage:
            return Outcome("skipped", str(shortage))
        except LaunchError as error:
            return Outcome("failed", str(error))
        except BaseException:
            self._drop_pool()
            raise
        if request.raises is not None and outcome.state in ("passed", "failed"):
            if outcome.state == "failed" and re.search(
                request.raises, outcome.message or outcome.text
            ):
                return Outcome("passed")
            got = outcome.text if outcome.state == "failed" else "every rank passed"
            return Outcome("failed", f"expected a failure matching {request.raises!r}, but: {got}")
        self.keep_logs |= outcome.state == "failed"
        return outcome

    def _pool_for(self, request: _Request, file: str) -> "_Pool":
        framework = request.framework
        if framework is None and request.recipe is None:
            used = imports(Program(command=[file], cwd=self.cwd))
            framework = "jax" if "jax" in used and "torch" not in used else "torch"
        key = request.processes, framework, request.recipe, tuple(request.overrides)
        if self.pool and self.pool.usable and self.key == key:
            return self.pool
        self._drop_pool()
        root = os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR") or self.scratch
        keys: dict[str, object] = {"backend": "local", "job.name": "tests", "restart.max": 0}
        keys |= {"backend.detach": False}
        keys |= {"run.root": escape(root), "job.cwd": escape(self.cwd)}
        keys |= {"job.env.PYTHONPATH": escape(embedded.search_path())}
        keys |= {"framework": framework} if framework else {}
        if request.recipe is None:
            keys |= {"accelerator": "cpu", "topology.processes_per_node": 2}
            keys |= {"timeouts.stall": 1, "timeouts.shutdown": 5}  # a stall is only noted
        if request.processes is not None:
            keys["topology.processes_per_node"] = request.processes
        job = embedded.configure([embedded.GENERATED_MAIN], request.overrides, request.recipe, keys)
        if job.config.accelerator.name != "auto":
            accelerator = installed().accelerator(job.config.accelerator.name)
            if reason := accelerator.why_skip_tests(job.config):
                raise Shortage(reason, 0)
        self.pool, self.key = _Pool(job, self.settings, self.scratch), key
        return self.pool

    def _drop_pool(self) -> None:
        if self.pool:
            self.pool.close()
        self.pool = None

    def close(self) -> None:
        self._drop_pool()
        if not self.keep_logs or os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR"):
            shutil.rmtree(self.scratch, ignore_errors=True)


class _Pool:
    def __init__(self, job: Job, settings: dict[str, Any], scratch: str) -> None:
        self.size = preview(job, installed(), to_run=True).world_size
        framework = next((name for name in ("jax", "torch") if name in job.frameworks), None)
        folder = tempfile.mkdtemp(dir=scratch)
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(f"{folder}/s")
        self.listener.listen(self.size)
        settings = settings | {"framework": framework, "folder": folder}
        main = _MAIN.format(imports=f"import {framework}\n" if framework else "", settings=settings)
        self.running = embedded.Running(job, {"main.py": main.encode()}, show=False)
        self.links: list[tuple[socket.socket, IO[bytes]]] = []
        self.usable = True

    def _connect(self) -> bool:
        deadline = time.monotonic() + _TO_START
        while len(self.links) < self.size:
            if select.select([self.listener], [], [], 0.05)[0]:
                sock = self.listener.accept()[0]
                self.links.append((sock, sock.makefile("rb")))
            elif self.running.poll(0) or time.monotonic() > deadline:
                return False
        return True

    def run(self, test: list[str], follows: list[str] | None, timeout: float) -> Outcome:
        self.usable, marks = False, self._log_sizes()
        outcome = self._outcome(test, follows, timeout) if self._connect() else self._verdict(0)
        if outcome.state == "failed" or not self.usable:
            self.usable = False
            self.running.stop()  # which also completes the logs
        if outcome.state == "failed":
            for rank in outcome.ranks[:1]:
                for stream, name in STREAMS.items():
                    path = self.running.run.log(0, rank, stream)
                    data = path.read_bytes()[marks.get(str(path), 0) :] if path.exists() else b""
                    outcome.output.append(
                        (f"{name[:6]} of rank {rank}", data.decode(errors="replace"))
                    )
        return outcome

    def _log_sizes(self) -> dict[str, int]:
        return {str(p): p.stat().st_size for p in self.running.run.attempt(0).glob("*/std*.log")}

    def _outcome(self, test: list[str], follows: list[str] | None, timeout: float) -> Outcome:
        waiting, results = dict(self.links), []
        deadline = time.monotonic() + timeout
        try:
            for sock in waiting:
                sock.sendall(json.dumps({"test": test, "follows": follows}).encode() + b"\n")
            while waiting and (left := deadline - time.monotonic()) > 0:
                for sock in select.select([*waiting], [], [], min(left, 0.1))[0]:
                    results.append(json.loads(waiting.pop(sock).readline()))
                    if results[-1]["state"] != "passed":
                        deadline = min(deadline, time.monotonic() + _FOR_THE_OTHERS)
                if self.running.poll(0):
                    return self._verdict(0)
        except (OSError, ValueError):  # a rank has died
            return self._verdict(10)
        self.usable = not waiting
        # Results are in order of arrival, so a failure comes before those that it brought about.
        for state in ("failed", "xfailed", "skipped"):
            if found := [result for result in results if result["state"] == state]:
                alike = [each for each in found if each["place"] == found[0]["place"]]
                first, ranks = (
                    min(alike, key=lambda each: each["rank"]),
                    sorted(e["rank"] for e in alike),
                )
                who = f"{state} on {named(ranks)} of {self.size}; this is rank {first['rank']}"
                self.usable &= len(found) == self.size and state == "skipped"
                return Outcome(
                    state,
                    f"{first['text']}\n{who}",
                    first["report"] | {"who": who},
                    tuple(ranks),
                    message=f"{first['message']}\n{who}",
                )
        if waiting:
            return self._timed_out(timeout)
        reports = (result["report"] for result in results)
        return Outcome("passed", report=next(reports) | {"who": ""})

    def _verdict(self, patience: float) -> Outcome:
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline and not self.running.poll():
            pass
        report = self.running.stop()
        text = render.verdict(report, self.running.run.path)
        if not report.cause or report.state == "cancelled":
            text = f"a rank left in the middle of the test\n{text}"
        return Outcome("failed", text, ranks=report.cause.ranks if report.cause else ())

    def _timed_out(self, timeout: float) -> Outcome:
        answer = looking.dump(self.running.handle)
        if answer is None or answer.cause is None:
            return self._verdict(0)
        lines = [
            f"the test did not finish in {timeout:g} s ({answer.cause.kind})",
            *render.explain(answer.cause, render.here(), stacks=4),
        ]
        return Outcome("failed", "\n".join(lines), ranks=answer.cause.ranks)

    def close(self) -> None:
        for sock, reader in self.links:
            reader.close()
            sock.close()
        self.listener.close()
        deadline = time.monotonic() + 60 * self.usable  # ranks tear their fixtures down, and exit
        while time.monotonic() < deadline and not self.running.poll():
            pass
        self.running.stop()
