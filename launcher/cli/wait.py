"""`launch wait`"""

from launcher.cli.parsers import Parser
from launcher.cli.sweep_table import print_sweep
from launcher.client import awaited, finding
from launcher.diagnosis import render


def main(arguments: list[str]) -> int:
    name = Parser("wait", run_dir=True).parse_args(arguments).run
    if sweep := finding.sweep_named(name):
        codes = [trial.wait().exit_code for trial in awaited.trials_of(sweep)]
        print_sweep(sweep, as_json=False)
        return next(filter(None, codes), 0)
    job = awaited.find(name or str(finding.going_on(None).path))
    report = job.wait()
    print(render.printable(render.verdict(report, job.path)))
    return report.exit_code
