"""source.json: the part of a run's code that its commit does not have, for `launch diff`."""

import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from launcher import git
from launcher.model.job import Job
from launcher.model.schema import Program
from launcher.runs.directory import SOURCE, RunDir
from launcher.runs.files import as_json
from launcher.runs.redact import Redactor
from launcher.worker.debug import swallow

_PROGRAMS = (".py", ".sh")
_SOURCES = (*_PROGRAMS, ".yaml", ".yml", ".toml", ".cfg", ".cu", ".cuh", ".cpp", ".c", ".h")
_LARGEST, _MOST_IN_ALL, _MOST_FILES = 256 << 10, 2 << 20, 500


class Recorder:
    """It works in a thread, because git may take long in a large checkout."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.known: dict[object, dict[str, Any]] = {}

    def record(self, job: Job, program: Program) -> Future[None]:
        """`program` is the job's as it was asked for, before any snapshot."""
        try:
            return self.thread.submit(self._record, job, program)
        except RuntimeError:  # no more threads are allowed, which the job is about to find too
            skipped: Future[None] = Future()
            skipped.set_result(None)
            return skipped

    def _record(self, job: Job, program: Program) -> None:
        run = RunDir(job.run_dir)
        if program.snapshot and job.resumed and (run.own / SOURCE).exists():
            return
        scripts = tuple(word for word in program.command if word.endswith(_PROGRAMS))
        with swallow(OSError, ValueError):
            key = program.cwd, scripts
            if key not in self.known:
                self.known[key] = _read(program.cwd, scripts)
            redact, found = Redactor(job.config), self.known[key]
            files = {name: text and redact.text(text) for name, text in found["files"].items()}
            run.write(SOURCE, as_json(found | {"files": files}), private=True)


def _read(cwd: str, scripts: tuple[str, ...]) -> dict[str, Any]:
    """Each file has its text, or what stands for one that is not kept, or None if it is gone."""
    top = git.top(cwd)
    names = [os.path.relpath(os.path.join(cwd, script), top or cwd) for script in scripts]
    if top:
        names += git.names(top, "diff", "HEAD", "--name-only", "--no-renames", "-z")
        patterns = (f"*{suffix}" for suffix in _PROGRAMS)
        names += git.names(top, "ls-files", "-z", "--others", "--exclude-standard", "--", *patterns)
    files: dict[str, str | None] = {}
    room = _MOST_IN_ALL
    for name in list(dict.fromkeys(names))[:_MOST_FILES]:
        path = Path(top or cwd, name)
        if not path.is_file():
            files[name] = None
        elif (size := path.stat().st_size) > _LARGEST:
            files[name] = f"({size} bytes)\n"
        elif name.endswith(_SOURCES) and (room := room - size) > 0:
            files[name] = path.read_bytes().decode(errors="replace")
        else:
            files[name] = f"(sha256 {hashlib.sha256(path.read_bytes()).hexdigest()[:16]})\n"
    return {"top": top, "files": files}
