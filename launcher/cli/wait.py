"""`launch wait`"""

from launcher.cli.parsers import Parser
from launcher.cli.sweep_table import print_sweep
from launcher.client import awaited, finding
from launcher.client.waiting import waiting_for
from launcher.diagnosis import render


def main(arguments: list[str]) -> int:
    name = Parser("wait", run_dir=True).parse_args(arguments).run
    name = name or finding.run_or_sweep_going_on()
    if sweep := finding.sweep_named(name):
        with waiting_for(f"{render.short(sweep.path)} to end"):
            codes = [trial.wait().exit_code for trial in awaited.trials_of(sweep)]
        print_sweep(sweep, as_json=False)
        return next(filter(None, codes), 0)
    job = awaited.find(name)
    with waiting_for(f"{render.short(job.path)} to end"):
        report = job.wait()
    print(render.printable(render.verdict(report, job.path)))
    return report.exit_code
