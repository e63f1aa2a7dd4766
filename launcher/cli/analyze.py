"""`launch analyze`"""

import gc
import json
import resource
from pathlib import Path

import psutil

from launcher.cli.parsers import Parser
from launcher.diagnosis import dumps, render
from launcher.errors import LaunchError
from launcher.model import records
from launcher.registry import installed
from launcher.runs.directory import FORMAT, RunDir
from launcher.worker.debug import swallow
from launcher.worker.ranges import named


def main(arguments: list[str]) -> int:
    parser = Parser("analyze")
    parser.add_argument(
        "folder", nargs="?", metavar="DIR", help="dumps, or a run; default: the latest"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    folder = Path(options.folder) if options.folder else RunDir.find(None).path
    if not folder.is_dir():
        raise LaunchError(f"{folder} is not a folder. Name the one that holds the dumps.")
    attempts = [RunDir(folder).attempt(number) for number in RunDir(folder).attempts()]
    places = [place / "dumps" for place in (*reversed(attempts), folder)]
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
    if options.json:
        facts = {"cause": records.dump(cause), "ranks": sorted(found), "notes": problems + doubts}
        print(json.dumps({"format": FORMAT, **facts}))
        return 0
    if cause:
        verdict = cause.kind
    else:
        verdict = "no verdict" if dumps.is_too_thin(found) else "no rank is behind or at odds"
    print(f"launch: dumps of {named(found)}: {verdict}")
    lines = render.explain(cause, render.here()) if cause else []
    if len(problems) > 8:
        problems[8:] = [f"and {len(problems) - 8} more files"]
    notes = problems + doubts
    print(
        "\n".join([*lines, *(f"  note     {note}" for note in notes)])
        .encode(errors="replace")
        .decode()
    )
    return 0
