"""Give a record to a run that an earlier release has stored, so that it can be resumed."""

import contextlib

from launcher.runs import catalog, removal
from launcher.runs.directory import CONFIG, EVENTS, INFO, REPORT, SOURCE, RunDir
from launcher.runs.files import write_file

HIDDEN = frozenset((
    ".agent.log", ".alive", ".code.tar.gz", ".collected", ".job.json", ".left", ".meeting.json",
    ".nodes", ".relay", ".requeue", ".reserve", ".secret", "call", "requests",
))  # fmt: skip
"""What such a release kept at the top of a run directory, besides the files of format 1."""


def adopt(run: RunDir) -> None:
    """Does nothing to any other folder. The run goes on being read from the top until the caller
    writes its run.json, so nothing is lost if this is cut short."""
    if not (run.is_of_an_earlier_release and catalog.holds_a_run(run.path)):
        return
    run.own.mkdir(exist_ok=True)
    removal.note_what_was_there(run)
    for name in (CONFIG, EVENTS, SOURCE):
        with contextlib.suppress(FileNotFoundError):
            write_file(run.own / name, (run.path / name).read_bytes(), private=name == SOURCE)
    for name in (CONFIG, SOURCE, REPORT, INFO):
        with contextlib.suppress(FileNotFoundError):
            run.own_up_to(name, (run.path / name).read_bytes())
