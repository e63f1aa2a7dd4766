"""`launch status`"""

import json
from typing import Any

from launcher.cli.parsers import Parser
from launcher.client import finding
from launcher.client.run import Run
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.model import records
from launcher.runs import account
from launcher.worker.debug import swallow

_FOR_THE_RANKS = 3
_STATES_OF_AFFAIRS = ("stall", "waiting", "stopping")
_WHAT_ENDS_THEM = ("stall_ended", "attempt_started", "attempt_ended", "finished")


def main(arguments: list[str]) -> int:
    parser = Parser("status", run_dir=True)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    if sweep := finding.sweep_named(options.run):
        from launcher.cli.sweep_table import print_sweep

        print_sweep(sweep, options.json)
        return 0
    run = finding.latest(options.run)
    (state, detail), path = run.state(), run.directory.path
    progress = _progress(run) if state == "running" else {}
    events, attempt, elapsed = run.events(), run.latest_attempt(), run.elapsed()
    ranks = sum(node["processes"] for node in attempt.get("nodes", ()))
    slow = account.current_stragglers(events) if state == "running" else ()
    if options.json:
        attempts = sum(event["event"] == "attempt_started" for event in events)
        facts = {"state": state, "detail": detail, "attempts": attempts, "world_size": ranks}
        facts |= {"elapsed": elapsed, "progress": progress, "stragglers": records.dump(slow)}
        print(json.dumps({"format": 1, "run_dir": str(path), **facts}))
        return 0
    lines = [f"{render.short(path)}: {state}{f': {detail}' if detail else ''}"]
    if attempt:
        hosts = render.hosts([node["host"] for node in attempt["nodes"]])
        took = f"; {render.duration(elapsed)} elapsed" if elapsed else ""
        size = "1 rank" if ranks == 1 else f"{ranks} ranks"
        lines.append(f"attempt {attempt['attempt']}, {size} on {hosts}{took}")
    if progress.get("steps"):
        lines.append(f"{progress['steps']:,} optimizer steps in this attempt")
    if progress.get("last_line"):
        lines.append(f"rank {progress['rank']} last printed: {progress['last_line']}")
    lines += [f"straggler: {render.straggler(each, render.here())}" for each in slow]
    news = [e for e in events if e["event"] in (*_STATES_OF_AFFAIRS, *_WHAT_ENDS_THEM)][-1:]
    if state == "running" and news and news[0]["event"] in _STATES_OF_AFFAIRS:
        lines.append(news[0]["message"])
    print(render.printable("\n".join(lines)))
    return 0


def _progress(run: Run) -> dict[str, Any]:
    """Of the first rank that has printed anything."""
    with swallow(LaunchError):  # someone else's run takes no requests
        views = run.views(_FOR_THE_RANKS) or []
        for view in sorted(views, key=lambda view: not view.last_line)[:1]:
            return {"rank": view.rank, "steps": view.steps, "last_line": view.last_line}
    return {}
