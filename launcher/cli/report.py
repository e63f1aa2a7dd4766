"""`launch report`"""

import json
from pathlib import Path

from launcher.cli.pages import save_page
from launcher.cli.parsers import Parser
from launcher.client import finding
from launcher.client.state import GOING_ON
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.model import records
from launcher.present import page
from launcher.runs.files import FORMAT


def main(arguments: list[str]) -> int:
    parser = Parser("report", run_dir=True)
    parser.add_argument("--full", action="store_true", help="with every distinct stack, uncut")
    parser.add_argument("--json", action="store_true")
    parser.add_argument(
        "--html", nargs="?", const="", metavar="FILE", help="default: RUN_DIR/report.html"
    )
    options = parser.parse_args(arguments)
    if options.run is None and options.html and Path(options.html).is_dir():  # --html RUN_DIR
        options.run, options.html = options.html, ""
    if options.html is None and (sweep := finding.sweep_named(options.run)):
        from launcher.cli.sweep_table import print_sweep

        print_sweep(sweep, options.json)
        return 0
    found = finding.latest(options.run)
    run, state = found.directory, found.state
    report = found.start.report() if state.name in ("died", *GOING_ON) else state.report
    if not report:
        why = state.detail if state.name == "died" else f"it is {state.name}"
        if state.name == "unknown":
            why += f": {state.detail.rstrip('.')}"
        raise LaunchError(f"{run.path} has no report: {why}. See `launch logs` and `launch dump`.")
    if options.html is not None:
        print(render.short(save_page(page.build(run, report), run, "report.html", options.html)))
    elif options.json:
        print(json.dumps({"format": FORMAT, **records.dump(report)}))
    else:
        print(render.verdict(report, run.path, options.full).encode(errors="replace").decode())
    return 0
