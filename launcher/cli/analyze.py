"""`launch analyze`"""

import gc
import json
import resource
import time
from pathlib import Path

import psutil

from launcher.cli.parsers import Parser
from launcher.client import finding
from launcher.diagnosis import dumps, quiet, render
from launcher.errors import LaunchError
from launcher.model import events, records
from launcher.model.evidence import Dump
from launcher.registry import installed
from launcher.runs.directory import RunDir
from launcher.runs.files import FORMAT
from launcher.worker.debug import swallow
from launcher.worker.ranges import named

_AT_ONE_TIME = 10


def main(arguments: list[str]) -> int:
    parser = Parser("analyze")
    parser.add_argument(
        "folder", nargs="?", metavar="DIR", help="dumps, or a run; default: the latest"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    folder = Path(options.folder) if options.folder else finding.directory(None).path
    if not folder.is_dir():
        raise LaunchError(f"{folder} is not a folder. Name the one that holds the dumps.")
    attempts = [RunDir(folder).attempt(number) for number in RunDir(folder).attempt_folders()]
    places = [place / "dumps" for place in (*reversed(attempts), folder)]
    places += [place for each in reversed(attempts) for place in sorted(each.glob("*/dumps"))]
    folder = next((place for place in places if any(place.glob("*"))), folder)
    with swallow(ValueError, OSError):  # a few bytes of pickle can ask for gigabytes
        resource.setrlimit(
            resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (4 << 30),) * 2
        )
    gc.disable()  # dumps are millions of objects and no cycles
    files = sorted(path for path in folder.glob("[!.]*") if path.is_file())
    found, problems = dumps.read(files, installed().all())
    if not found:
        seen = f" ({problems[0]})" if problems else ""
        raise LaunchError(
            f"{folder} has no dump that can be read{seen}. Their names end in the rank."
        )
    cause, doubts = dumps.judge(found)
    stamps = [rank.dump for rank in found.values() if rank.dump]
    went_on = _job_went_on(folder)
    is_routine = bool(stamps) and all(each.on_request for each in stamps)
    if cause and cause.kind == "hang" and (is_routine or went_on):
        cause = quiet.only_slow(cause)
    if went_on:
        doubts.append("the job went on after these dumps were taken")
    taken, age = _age(stamps)
    if options.json:
        facts = {"cause": records.dump(cause), "ranks": sorted(found), "notes": problems + doubts}
        facts["time"] = taken
        print(json.dumps({"format": FORMAT, **facts}))
        return 0
    if cause:
        verdict = cause.kind
    else:
        verdict = "no verdict" if dumps.is_too_thin(found) else "no rank is behind or at odds"
    print(f"launch: dumps of {named(found)}: {verdict}")
    lines = [f"  taken    {age}"] if age else []
    lines += render.explain(cause, render.here()) if cause else []
    if len(problems) > 8:
        problems[8:] = [f"and {len(problems) - 8} more files"]
    notes = problems + doubts
    print(
        "\n".join([*lines, *(f"  note     {note}" for note in notes)])
        .encode(errors="replace")
        .decode()
    )
    return 0


def _age(stamps: list[Dump]) -> tuple[float | None, str]:
    """When the dumps are from, as a time and in words."""
    if taken := [each.taken for each in stamps if each.taken]:
        spread = max(taken) - min(taken)
        apart = f"; the oldest is {render.duration(spread)} older" if spread > _AT_ONE_TIME else ""
        return max(taken), _ago(max(taken)) + apart
    if calls := [each.last_call for each in stamps if each.last_call]:
        return max(calls), f"after the last call on record, which was {_ago(max(calls))}"
    return None, ""


def _ago(moment: float) -> str:
    return f"{render.duration(time.time() - moment)} ago, at {render.date(moment)}"


def _job_went_on(folder: Path) -> bool:
    """Whether these are a run's own dumps, and what they show did not last."""
    attempt = folder.resolve().parent
    run = RunDir(attempt.parent)
    number = next((each for each in run.attempts() if run.attempt(each) == attempt), None)
    went_on, current = False, None
    if number is not None:
        for event in run.read_events()[0]:
            match event:
                case events.AttemptStarted():
                    current = event.attempt
                case events.Stall() | events.Dumped() | events.StallEnded() if current == number:
                    went_on = isinstance(event, events.StallEnded)
                case events.AttemptEnded() if current == number:
                    went_on = event.cause is None or (went_on and event.cause.kind == "cancelled")
    return went_on
