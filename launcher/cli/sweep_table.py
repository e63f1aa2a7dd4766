"""The table of a sweep's trials."""

import json
from collections.abc import Mapping

from launcher.client import finding
from launcher.diagnosis import render
from launcher.model.report import Report
from launcher.present.tables import show
from launcher.runs import catalog
from launcher.runs.catalog import Entry
from launcher.runs.files import FORMAT
from launcher.runs.sweep import SweepDir, Trial


def entry_of(sweep: SweepDir, trial: Trial) -> Entry:
    run = sweep.run_of(trial)
    if not (entry := run and catalog.entry(str(run.path))):
        return Entry("", "not started" if trial.run_dir is None else "removed")
    finding.settle(entry, ask=True)
    return entry


def print_sweep(sweep: SweepDir, as_json: bool, known: Mapping[int, Report] = {}) -> None:
    """`known` are reports, by trial, that a full disk may have kept from their files."""
    trials = [(trial, entry_of(sweep, trial)) for trial in sweep.trials()]
    for number, report in known.items():
        entry = trials[number][1]
        entry.state, entry.exit_code = report.state, report.exit_code
        entry.cause = report.cause.summary if report.cause else ""
    if as_json:
        listed = [
            {"parameters": trial.parameters, "run_dir": entry.path or None, "state": entry.state}
            | {"exit_code": entry.exit_code, "duration": entry.duration, "cause": entry.cause}
            for trial, entry in trials
        ]
        print(json.dumps({"format": FORMAT, "sweep": str(sweep.path), "trials": listed}))
        return
    rows = [
        (
            " ".join(trial.parameters),
            entry.state,
            "" if entry.exit_code is None else entry.exit_code,
            "" if entry.duration is None else render.duration(entry.duration),
            render.short(entry.path),
            entry.cause,
        )
        for trial, entry in trials
    ]
    show(("job", "state", "exit", "time", "run directory", "cause"), rows, whole="run directory")
