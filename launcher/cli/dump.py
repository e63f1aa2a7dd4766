"""`launch dump`"""

import time

from launcher.cli.parsers import Parser
from launcher.client import finding, looking
from launcher.client.run import Run
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.model.plan import attempt_folder


def main(arguments: list[str]) -> int:
    run = Run.open(finding.going_on(Parser("dump", run_dir=True).parse_args(arguments).run))
    looking.require_running(run)
    answer = looking.dump(run)
    if not (answer and answer.cause):
        raise LaunchError(
            f"{run.name} gave no dump; it has ended, or has no ranks yet. See `launch status`."
        )
    for cause in (answer.cause, *answer.others):
        print("\n".join(render.explain(cause, render.here(), full=True)) + "\n" * bool(cause.role))
    where = answer.cause.logs or attempt_folder(answer.attempt)
    folder = render.short(run.directory.path / where / "dumps")
    if answer.others:
        folder += ", and likewise for the other roles"
    print(f"The job goes on. Dumps from {render.date(time.time())} are in {folder}")
    return 0
