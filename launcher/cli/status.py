"""`launch status`"""

import json
import time
from typing import Any

from launcher.cli.parsers import Parser
from launcher.client import finding, looking, trust
from launcher.client.run import Run
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.model import events as ev
from launcher.model import records
from launcher.model.files import Lag
from launcher.model.protocol import Answer
from launcher.runs import account
from launcher.runs.start import Start
from launcher.worker.debug import swallow

_FOR_THE_RANKS = 3
_STATES_OF_AFFAIRS = (ev.Stall, ev.Waiting, ev.Stopping)
_WHAT_ENDS_THEM = (ev.StallEnded, ev.AttemptStarted, ev.AttemptEnded, ev.Finished, ev.GangReady)


def main(arguments: list[str]) -> int:
    parser = Parser("status", run_dir=True)
    parser.add_argument("--json", action="store_true")
    parser.add_argument(
        "--trust",
        action="store_true",
        help="run the commands by which it is reached, though you did not start it here",
    )
    options = parser.parse_args(arguments)
    if sweep := finding.sweep_named(options.run):
        from launcher.cli.sweep_table import print_sweep

        print_sweep(sweep, options.json)
        return 0
    directory = finding.directory(options.run)
    if options.trust:
        trust.accept(Start.latest(directory))
    run = Run.open(directory)
    seen = _look(run)
    progress = _progress(seen)
    if options.json:
        print(json.dumps(_as_json(run, progress) | {"copies": records.dump(seen.lag)}))
    else:
        print(render.printable("\n".join([*_lines(run, progress), *_about_files(run, seen.lag)])))
    return 0


def _as_json(run: Run, progress: dict[str, Any]) -> dict[str, Any]:
    is_running = run.state.name == "running"
    return {
        "format": 1,
        "run_dir": str(run.directory.path),
        "state": run.state.name,
        "detail": run.state.detail,
        "last_heard": run.last_heard(),
        "attempts": len({e.attempt for e in run.events() if isinstance(e, ev.AttemptStarted)}),
        "world_size": sum(each.world_size for each in run.latest_gangs()),
        "elapsed": run.elapsed(),
        "progress": progress,
        "stragglers": records.dump(account.current_stragglers(run.events()) if is_running else ()),
    }


def _lines(run: Run, progress: dict[str, Any]) -> list[str]:
    state = run.state
    lines = [": ".join(filter(None, [run.name, state.name, state.detail]))]
    if state.name == "unknown":
        lines.append(render.last_heard(run.last_heard(), time.time()))
        lines.append(
            f"if its nodes are gone for good, `launch cancel --force {run.name}` gives it up"
        )
    started = {(e.attempt, e.gang) for e in run.events() if isinstance(e, ev.RanksStarted)}
    for attempt in run.latest_gangs():
        hosts = render.hosts([node.host for node in attempt.nodes])
        size = "1 rank" if attempt.world_size == 1 else f"{attempt.world_size} ranks"
        gang = f"{attempt.gang}: " if attempt.gang else ""
        lines.append(f"{gang}attempt {attempt.attempt}, {size} on {hosts}")
        if attempt.gang and (attempt.attempt, attempt.gang) not in started:
            lines[-1] += ", not started"
    if run.latest_attempt() and (elapsed := run.elapsed()):
        took = f"{render.duration(elapsed)} elapsed"
        lines[-1] += f"\n{took}" if run.latest_gangs()[0].gang else f"; {took}"
    if state.name != "running":
        return lines
    if run.routed and (unreached := run.routed.unreached()):
        lines.append(f"cannot reach {unreached}")
    if rest := account.rest(run.events()):
        return [*lines, rest]
    if progress.get("steps"):
        lines.append(f"{progress['steps']:,} optimizer steps in this attempt")
    if progress.get("last_line"):
        gang = f" of {progress['gang']}" if progress.get("gang") else ""
        lines.append(f"rank {progress['rank']}{gang} last printed: {progress['last_line']}")
    for each in account.current_stragglers(run.events()):
        lines.append(f"straggler: {render.straggler(each, render.here())}")
    news = [e for e in run.events() if isinstance(e, _STATES_OF_AFFAIRS + _WHAT_ENDS_THEM)]
    if news and isinstance(news[-1], _STATES_OF_AFFAIRS) and news[-1].message:
        lines.append(news[-1].message)
    return lines


def _about_files(run: Run, lag: Lag | None) -> list[str]:
    if lag:
        kept = f"{lag.files:,} file{'s' * (lag.files != 1)} ({render.size(lag.size)})"
        behind = f"{render.duration(lag.seconds)} behind" if lag.seconds else "up to date"
        return [
            ": ".join(
                filter(None, [f"the copies of the job's files, {kept}, are {behind}", lag.why])
            )
        ]
    if run.routed and run.state.has_ended and not run.files.finds_that_there_are_none():
        left = run.files.left()
        what = f"it lacks {left}" if left else "the job's files have not been fetched"
        return [f"{what}; `launch pull {run.name}` fetches them"]
    if run.routed and run.state.has_ended and run.files.tally.has_lost_files:
        return ["it lacks whatever was only on a disk that is gone"]
    return []


def _look(run: Run) -> Answer:
    with swallow(LaunchError):  # someone else's run takes no requests
        has_ranks = run.state.name == "running" and not account.rest(run.events())
        if has_ranks and (answer := looking.look(run, _FOR_THE_RANKS)):
            return answer
    return Answer("")


def _progress(seen: Answer) -> dict[str, Any]:
    """Of the first rank that has printed anything."""
    for view in sorted(seen.views, key=lambda view: (not view.last_line, not view.steps))[:1]:
        gang = {"gang": view.gang} if view.gang else {}
        return {"rank": view.rank, "steps": view.steps, "last_line": view.last_line, **gang}
    return {}
