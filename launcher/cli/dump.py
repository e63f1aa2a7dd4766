"""`launch dump`"""

import time

from launcher.cli.parsers import Parser
from launcher.client import finding
from launcher.diagnosis import render
from launcher.errors import LaunchError


def main(arguments: list[str]) -> int:
    run = finding.going_on(Parser("dump", run_dir=True).parse_args(arguments).run)
    path = run.directory.path
    run.require_running()
    if not (answer := run.dump()):
        raise LaunchError(
            f"{path} gave no dump; it has ended, or has no ranks yet. See `launch status`."
        )
    attempt, cause = answer
    print("\n".join(render.explain(cause, render.here(), full=True)))
    folder = render.short(run.directory.attempt(attempt) / "dumps")
    print(f"The job goes on. Dumps from {render.date(time.time())} are in {folder}")
    return 0
