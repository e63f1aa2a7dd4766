"""`launch dump`"""

import time

from launcher.cli.parsers import Parser
from launcher.client import finding, looking
from launcher.client.run import Run
from launcher.diagnosis import render
from launcher.errors import LaunchError


def main(arguments: list[str]) -> int:
    run = Run.open(finding.going_on(Parser("dump", run_dir=True).parse_args(arguments).run))
    looking.require_running(run)
    answer = looking.dump(run)
    if not (answer and answer.cause):
        raise LaunchError(
            f"{run.name} gave no dump; it has ended, or has no ranks yet. See `launch status`."
        )
    attempt, cause = answer.attempt, answer.cause
    print("\n".join(render.explain(cause, render.here(), full=True)))
    folder = render.short(run.directory.attempt(attempt) / "dumps")
    print(f"The job goes on. Dumps from {render.date(time.time())} are in {folder}")
    return 0
