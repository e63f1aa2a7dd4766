"""`launch cancel`"""

import time

from launcher.cli.parsers import Parser
from launcher.client.state import RunState
from launcher.diagnosis.render import short
from launcher.errors import LaunchError
from launcher.runs.directory import RunDir

_PATIENCE = 10


def main(arguments: list[str]) -> int:
    run = RunDir.find(Parser("cancel", run_dir=True).parse_args(arguments).run)
    state = RunState(run)
    if state.is_over():
        print(f"{short(run.path)} has already ended: {state.now()[0]}")
        return 0
    try:
        request = run.request("cancel")
    except OSError as error:
        raise LaunchError(f"cannot write to {run.path}: {error.strerror}. Is it yours?") from None
    deadline, scheduler = time.monotonic() + _PATIENCE, state.submission
    while not state.is_over():
        unread = request.exists() and (time.monotonic() > deadline or state.now()[0] == "pending")
        if unread and scheduler:
            scheduler.cancel()
            scheduler, deadline = None, float("inf")
        elif unread and deadline < time.monotonic():
            print(f"{short(run.path)} does not answer; it will stop when it reads the request")
            return 1
        time.sleep(0.1)
    print(f"{short(run.path)}: {state.now()[0]}")
    return 0
