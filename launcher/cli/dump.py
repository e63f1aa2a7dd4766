"""`launch dump`"""

from launcher.cli.parsers import Parser
from launcher.client.dumping import request_dump
from launcher.client.state import RunState
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.runs.directory import RunDir


def main(arguments: list[str]) -> int:
    run = RunDir.find(Parser("dump", run_dir=True).parse_args(arguments).run)
    state = RunState(run)
    if (now := state.now()[0]) not in ("running", "unknown"):
        raise LaunchError(f"{run.path} is not running ({now}). `launch report` has its verdict.")
    if not (answer := request_dump(run, state.is_over)):
        raise LaunchError(
            f"{run.path} gave no dump; it has ended, or has no ranks yet. See `launch status`."
        )
    attempt, cause = answer
    print("\n".join(render.explain(cause, full=True)))
    print(f"The job goes on. Dumps are in {render.short(run.attempt(attempt) / 'dumps')}")
    return 0
