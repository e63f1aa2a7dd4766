"""`launch logs`"""

import dataclasses
import time

from launcher.cli.parsers import Parser
from launcher.client import finding
from launcher.errors import LaunchError
from launcher.model.schema import Logs
from launcher.present.console import Console
from launcher.present.follow import Follower
from launcher.runs.feed import Feed


def main(arguments: list[str]) -> int:
    parser = Parser("logs", run_dir=True)
    parser.add_argument("--rank", type=int, help="one rank, without a prefix")
    parser.add_argument("--attempt", type=int, help="one attempt; default: all, in order")
    parser.add_argument("--follow", "-f", action="store_true", help="until the run ends")
    parser.add_argument(
        "--tail", "-n", type=int, metavar="N", help="of each log of the last attempt"
    )
    options = parser.parse_args(arguments)
    if options.tail is not None and options.tail < 0:
        raise LaunchError("--tail takes a number of lines. Try --tail 20.")
    run, logs = finding.latest(options.run), Logs()
    attempts = run.directory.attempts()
    started = [event for event in run.events() if event["event"] == "attempt_started"]
    if options.rank is not None:
        size = max((sum(node["processes"] for node in e["nodes"]) for e in started), default=0)
        if options.rank < 0 or 0 < size <= options.rank:
            raise LaunchError(
                f"this run has no rank {options.rank}. Its ranks are 0 to {size - 1}."
            )
        logs = dataclasses.replace(logs, console=f"{options.rank}:all", prefix="")
    if options.attempt not in (None, *attempts) and not options.follow:
        raise LaunchError(f"this run has no attempt {options.attempt}. It has {attempts}.")
    console = Console.standard()
    console.quiet_when_closed = True
    follower = Follower(Feed(run.directory), console, logs, narrate=options.rank is None)
    follower.only_attempt = options.attempt
    if options.tail is not None and started:
        number = started[-1]["attempt"] if options.attempt is None else options.attempt
        follower.last_lines_of, follower.last_lines = number, options.tail
        follower.offset = run.directory.offset_of_attempt(number)
    while options.follow and console.sinks[1] and not run.is_over():
        if not follower.step():
            time.sleep(0.1)
    follower.step(final=True)
    return 0
