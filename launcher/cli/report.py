"""`launch report`"""

import json
from pathlib import Path

from launcher.cli.parsers import Parser
from launcher.client import finding
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.model import records
from launcher.present import page
from launcher.runs.directory import FORMAT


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
    run, (state, detail) = found.directory, found.state()
    if not (report := run.report()):
        why = detail if state == "died" else f"it is {state}"
        raise LaunchError(f"{run.path} has no report: {why}. See `launch logs` and `launch dump`.")
    if options.html is not None:
        target = Path(options.html or run.path / "report.html")
        try:
            target.write_text(page.build(run, report), encoding="utf-8")
        except OSError as error:
            raise LaunchError(
                f"cannot write {target}: {error.strerror}. Use --html FILE."
            ) from None
        print(render.short(target))
    elif options.json:
        print(json.dumps({"format": FORMAT, **records.dump(report)}))
    else:
        print(render.verdict(report, run.path, options.full).encode(errors="replace").decode())
    return 0
