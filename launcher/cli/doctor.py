"""`launch doctor`"""

import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterator

from launcher import embedded
from launcher.cli.parsers import Parser
from launcher.client import cleaning, doctor
from launcher.client.waiting import waiting_for
from launcher.config.interpolate import EXAMPLES, escape
from launcher.diagnosis.render import printable
from launcher.model.events import Examined
from launcher.model.finding import Finding
from launcher.model.job import Job
from launcher.registry import installed
from launcher.runs import catalog

_CHECK = str(EXAMPLES / "collective.py")
_QUIET_AND_BRIEF = ["timeouts.job=2m", "logs.console=none", "job.warm_start=false", "restart.max=0"]


def main(arguments: list[str]) -> int:
    parser = Parser("doctor")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="such as job.python=..., or backend=... to check its nodes",
    )
    overrides = parser.parse_args(arguments).overrides
    job, problems = embedded.configure([_CHECK], overrides), 0
    is_remote = installed().backend(job.config.backend.name).remote
    for finding in _on_the_nodes(job, overrides) if is_remote else _here(job, overrides):
        is_a_problem = bool(finding.fix) and finding.breaks_jobs
        label = "PROBLEM" if is_a_problem else "warning" if finding.fix else "ok"
        print(printable(f"{label:<8} {finding.text}"), flush=True)
        if finding.fix:
            print(printable(f"{'':<8} fix: {finding.fix}"))
        problems += is_a_problem
    return int(problems > 0)


def _here(job: Job, overrides: list[str]) -> Iterator[Finding]:
    yield from doctor.findings(job.config)
    if doctor.can_run_a_job():
        with tempfile.TemporaryDirectory() as folder:
            fixed = ["accelerator=cpu", "topology.processes_per_node=2", f"run.dir={folder}/run"]
            running = embedded.Running(_check([_CHECK], [*overrides, *fixed]), show=False)
            yield _collective(running)


def _on_the_nodes(job: Job, overrides: list[str]) -> Iterator[Finding]:
    """A small job runs there, whose agents look at their machines first."""
    yield from installed().backend(job.config.backend.name).examine(job.config)
    with tempfile.TemporaryDirectory() as folder:
        command = [_CHECK]
        if job.shipment and job.shipment.roots:  # send the check, and none of the user's code
            command = [shutil.copy(_CHECK, folder)]
            overrides = [*overrides, f"job.cwd={escape(folder)}"]
        elif job.shipment:
            with open(_CHECK) as file:
                command = ["python", "-c", file.read()]
        check = dataclasses.replace(_check(command, overrides), is_a_checkup=True)
        running = embedded.Running(check, show=False)
        with waiting_for(f"a small job on the nodes of backend={job.config.backend.name}"):
            outcome = _collective(running)
    for event in running.handle.events():
        if isinstance(event, Examined):
            for finding in event.findings:
                yield dataclasses.replace(finding, text=f"{event.host}: {finding.text}")
    yield outcome
    if not outcome.fix and (entry := catalog.entry(os.fspath(running.run.path))):
        if candidate := cleaning.measure(entry):
            cleaning.Cleaner(lambda line: None).remove(candidate)


def _check(command: list[str], overrides: list[str]) -> Job:
    return embedded.configure(command, [*overrides, "job.name=doctor", *_QUIET_AND_BRIEF])


def _collective(running: embedded.Running) -> Finding:
    report = running.wait()
    if cause := report.cause:
        what = "a job cannot start" if cause.kind == "start_failed" else "a collective failed"
        return Finding(
            f"{what}: {cause.summary}", cause.advice or "Put that right, and run this again."
        )
    printed = running.run.log(report.attempts - 1, 0, 1).read_text(errors="replace")
    return Finding(printed.splitlines()[-1])
