"""`launch cancel`"""

import time

from launcher.cli.parsers import Parser
from launcher.client import finding
from launcher.client.run import Run
from launcher.diagnosis.render import short
from launcher.runs import presence
from launcher.runs.sweep import SweepDir

_FOR_THE_SWEEP_TO_READ_IT = 10


def main(arguments: list[str]) -> int:
    name = Parser("cancel", run_dir=True).parse_args(arguments).run
    if sweep := finding.sweep_named(name):
        return _sweep(sweep)
    return _one(finding.going_on(name))


def _one(run: Run) -> int:
    name = short(run.directory.path)
    if run.is_over():
        print(f"{name} has already ended: {run.state()[0]}")
    elif run.cancel():
        print(f"{name}: {run.state()[0]}")
    else:
        print(f"{name} does not answer; it will stop when it reads the request")
        return 1
    return 0


def _sweep(sweep: SweepDir) -> int:
    """Whatever starts its trials is told first, or ending one would let it start the next."""
    if presence.is_anyone_at_work(sweep.as_a_run):
        request = sweep.as_a_run.request("cancel")
        deadline = time.monotonic() + _FOR_THE_SWEEP_TO_READ_IT
        while request.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
    started = filter(None, map(sweep.run_of, reversed(sweep.trials())))
    codes = [_one(run) for run in map(Run.open, started) if not run.is_over()]
    print(f"{short(sweep.path)}: {'some trials are' if any(codes) else 'no trial is'} running")
    return max(codes, default=0)
