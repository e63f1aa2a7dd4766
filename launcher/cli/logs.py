"""`launch logs`"""

import dataclasses

from launcher.cli.parsers import Parser
from launcher.client import finding, looking
from launcher.client.run import Run
from launcher.errors import LaunchError
from launcher.model.events import AttemptStarted
from launcher.model.schema import Logs
from launcher.present.console import Console
from launcher.present.follow import Follower
from launcher.runs.feed import Feed


def main(arguments: list[str]) -> int:
    parser = Parser("logs", run_dir=True)
    parser.add_argument("--rank", type=int, help="one rank, without a prefix")
    parser.add_argument("--role", help="one role, or one replica as in trainer.1")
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
    started = [event for event in run.events() if isinstance(event, AttemptStarted)]
    gangs = looking.gangs_named(run, options.role) if options.role else None
    if gangs:
        started = [event for event in started if event.gang in ("", *gangs)]
    if options.rank is not None:
        size = max((event.world_size for event in started), default=0)
        if options.rank < 0 or 0 < size <= options.rank:
            raise LaunchError(
                f"this run has no rank {options.rank}. Its ranks are 0 to {size - 1}."
            )
        is_one = len({event.gang for event in started if event.gang}) <= 1
        logs = dataclasses.replace(
            logs, console=f"{options.rank}:all", prefix=logs.prefix * (not is_one)
        )
    if options.attempt not in (None, *attempts) and not options.follow:
        raise LaunchError(f"this run has no attempt {options.attempt}. It has {attempts}.")
    console = Console.standard()
    console.quiet_when_closed = True
    follower = Follower(
        Feed(run.directory), console, logs, narrate=options.rank is None and not gangs
    )
    follower.only_attempt, follower.only_gangs = options.attempt, gangs
    if options.tail is not None and started:
        of_the_job = [event.attempt for event in started if not event.gang]
        number = of_the_job[-1] if options.attempt is None else options.attempt
        shown = [e for e in started if e.attempt >= number]
        follower.last_lines_of = {(event.attempt, event.gang) for event in shown}
        follower.last_lines = options.tail
        follower.first_attempt = number if number in attempts else None
    if options.follow:
        _follow(run, follower)
    follower.step(final=True)
    if run.state.name == "unknown":
        run.say(f"there may be more, since the run's state is unknown: {run.state.detail}")
    return 0


def _follow(run: Run, follower: Follower) -> None:
    """Until the run ends, or nobody reads on."""
    told = "running"
    run.stay()
    while follower.console.sinks[1] and not run.state.has_ended:
        if run.state.name == "unknown" and run.obstacle:
            return  # nothing would ever tell us of its end
        if run.state.name != told and run.is_settled():
            told = run.state.name
            if told != "running":
                run.say(f"waiting for output; the run is {told}: {run.state.detail}")
        run.step(0 if follower.step() else 0.1)
        if run.state.has_ended:
            run.observe()
