"""Submit jobs."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from launcher.client import create, local, trust
from launcher.client.create import Draft
from launcher.client.started import StartedRun
from launcher.client.waiting import on_stderr, waiting_for
from launcher.errors import Unconfirmed
from launcher.model.job import Job, Submission
from launcher.planning.prepare import check_runnable
from launcher.registry import installed
from launcher.runs import source
from launcher.worker.debug import swallow


def check(job: Job) -> None:
    """Raise LaunchError for whatever would keep the job from starting. Nothing is made."""
    check_runnable(job, installed())
    create.check_free(job)


def start(
    jobs: Sequence[Job],
    terminal: tuple[int, ...] = (),
    files: Mapping[str, bytes] = {},
    wait: Callable[[str], None] | None = None,
    guards_here: bool = False,
) -> Iterator[StartedRun]:
    """Submit jobs of one backend as one request. Those that are never asked for leave no trace.

    `terminal` is the streams that the console shows on one. `files` go into each `call` folder.
    `wait` is the request's. With `guards_here`, this process is the guard of a local job, which
    makes it a subreaper.
    """
    backend = installed().backend(jobs[0].config.backend.name)
    if backend.remote:
        local.dismiss_early_agent()
    drafts: list[Draft] = []
    sources = source.Recorder()
    is_being_submitted = False
    try:
        for job in jobs:
            draft = Draft(dataclasses.replace(job, terminal=() if backend.remote else terminal))
            drafts.append(draft)
            draft.prepare(backend, files)
            draft.job = backend.stage_code(draft.job)
            if backend.remote:
                with draft.writing():
                    draft.store_the_job()
        request = backend.render_request([draft.job for draft in drafts])
        if wait:
            request = dataclasses.replace(request, wait=functools.partial(_wait, wait, drafts))
        with waiting_for(f"backend={backend.name} to take the job"):
            foreseen = backend.foresee(request) if backend.remote else ()
        if backend.remote:
            for index, draft in enumerate(drafts):
                with draft.writing():
                    draft.store_handle(foreseen[index] if foreseen else {})
        is_being_submitted = True
        submissions = _each_of(lambda: backend.submit_request(request), backend.name)
        for submission, asked in zip(submissions, jobs, strict=False):
            draft = drafts[0]
            if backend.remote:
                del drafts[0]  # whatever goes wrong now, the job exists and has to stay findable
                _store_handle(draft, submission)
            words = [word for program in asked.config.programs for word in program.command]
            recording = sources.record(
                draft.job, dataclasses.replace(asked.config.job, command=words)
            )
            run = StartedRun(draft, submission, recording, guards_here)
            if not backend.remote:
                del drafts[0]
            yield run
    except (KeyboardInterrupt, Unconfirmed):
        if is_being_submitted and backend.remote and drafts:
            drafts.pop(0).hand_over()  # it may have been accepted, so it has to stay findable
        raise
    finally:
        for draft in drafts:
            draft.take_back()


def _wait(wait: Callable[[str], None], drafts: list[Draft], reason: str) -> None:
    """Show other machines that these jobs are still being started."""
    for draft in drafts:
        with swallow(OSError):
            draft.start.starters.refresh(draft.starter)
    wait(reason)


def _store_handle(draft: Draft, submission: Submission) -> None:
    try:
        if not draft.store_handle(submission.handle):
            on_stderr(
                f"cannot write {trust.key_file()}, so no later command can reach this job. Set "
                "XDG_STATE_HOME to a folder of yours."
            )
    except OSError as error:
        on_stderr(f"cannot write to {draft.run.path}: {error.strerror}. The job goes on.")


def _each_of(submit: Callable[[], Iterable[Submission]], backend: str) -> Iterator[Submission]:
    what = f"backend={backend} to take the job"
    with waiting_for(what):
        submissions = iter(submit())
    while True:
        with waiting_for(what):
            submission = next(submissions, None)
        if submission is None:
            return
        yield submission
