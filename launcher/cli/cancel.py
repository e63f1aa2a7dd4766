"""`launch cancel`"""

from launcher.cli.parsers import Parser
from launcher.client import cancelling, finding, sweeps
from launcher.client.run import Run
from launcher.diagnosis.render import printable, short
from launcher.errors import LaunchError
from launcher.model.events import Resting
from launcher.present.console import Console
from launcher.present.transfer import showing
from launcher.runs.start import Start
from launcher.runs.sweep import SweepDir


def main(arguments: list[str]) -> int:
    parser = Parser("cancel", run_dir=True)
    parser.add_argument(
        "--force",
        action="store_true",
        help="give the run up if its nodes cannot be reached, so that it can be resumed elsewhere",
    )
    options = parser.parse_args(arguments)
    if sweep := finding.sweep_named(options.run):
        return _sweep(sweep, options.force)
    start = Start.latest(finding.going_on(options.run))
    return _one(Run.at(start), options.force, had_ended=start.final_report() is not None)


def _one(run: Run, force: bool, had_ended: bool = False) -> int:
    with showing(run.progress, Console.standard()):
        state = cancelling.cancel(run, force)
    run.close()
    if not state.has_ended:
        why = state.detail.rstrip(".") if state.name == "unknown" else "it does not answer"
        print(printable(f"{run.name} has not ended: {why}. The cancel stands until it has."))
        if state.name == "unknown":
            print(f"If its nodes are gone for good, run `launch cancel --force {run.name}`.")
        return 1
    if had_ended or state.name != "cancelled":
        given_up = "; its nodes are given up" if force else ""
        was_resting = any(isinstance(event, Resting) for event in run.events()) and not had_ended
        how = "is watched no longer" if was_resting else "has already ended"
        print(f"{run.name} {how}: {state.name}{given_up}")
    elif state.detail.startswith("given up"):
        print(f"{run.name}: cancelled; it is given up, and can be resumed")
    else:
        print(f"{run.name}: cancelled")
    if not force:
        run.say_what_is_missing()
    return 0


def _sweep(sweep: SweepDir, force: bool) -> int:
    """Whatever starts its trials is told first, or ending one would let it start the next."""
    is_stopped = sweeps.stop_whatever_runs(sweep)
    runs = []
    for directory in filter(None, map(sweep.run_of, reversed(sweep.trials()))):
        try:
            if not (start := Start.latest(directory)).final_report():
                runs.append(Run.at(start))
        except LaunchError as error:
            print(printable(f"{short(directory.path)} is left out: {error}"))
    for run in runs:  # or ending one would let the next in a queue start
        cancelling.ask_without_waiting(run)
    codes = [_one(run, force) for run in runs]
    print(f"{short(sweep.path)}: {'some trials are' if any(codes) else 'no trial is'} running")
    if not is_stopped:
        print("The command that runs the sweep does not answer. It will stop when it goes on.")
    return max(codes, default=0)
