"""`launch pull`"""

from pathlib import Path

from launcher.cli.parsers import Parser
from launcher.client import finding
from launcher.client.files.pull import Outcome
from launcher.client.files.transfers import Transfers
from launcher.client.run import Run
from launcher.diagnosis.render import printable
from launcher.errors import LaunchError
from launcher.present.console import Console
from launcher.present.transfer import showing
from launcher.runs import catalog
from launcher.runs.directory import RunDir


def main(arguments: list[str]) -> int:
    parser = Parser("pull")
    parser.usage = "launch pull [--give-up] [RUN_DIR | SWEEP_DIR] [PATTERN ...]"
    parser.add_argument(
        "words",
        nargs="*",
        metavar="PATTERN",
        help="paths in the run directory, written as in a .gitignore file; default: all",
    )
    parser.add_argument(
        "--give-up",
        action="store_true",
        help="fetch nothing, and do without the files that are only on the nodes",
    )
    options = parser.parse_intermixed_args(arguments)
    patterns, name = options.words, None
    if patterns and _is_meant_as_a_run(patterns[0]):
        name = patterns.pop(0)
    if options.give_up and (patterns or name is None):
        raise LaunchError(
            "--give-up is about all the files of one run. Name that run, and no more."
        )
    console = Console.standard()
    if name and (sweep := finding.sweep_named(name)):
        runs = list(filter(None, map(sweep.run_of, sweep.trials())))
    else:
        runs = [finding.directory(name)]
    codes = [_one(each, patterns, options.give_up, console) for each in runs]
    return max(codes, default=0)


def _is_meant_as_a_run(word: str) -> bool:
    """A mistyped run must not be taken for a pattern of the latest one."""
    root = Path(finding.default_root())
    is_one = any(
        catalog.is_a_run(each) or catalog.is_a_sweep(each) for each in (Path(word), root / word)
    )
    return is_one or Path(word).absolute().parent == root.absolute()


def _one(directory: RunDir, patterns: list[str], give_up: bool, console: Console) -> int:
    def say(text: str) -> None:
        console.say(printable(f"launch: {text}"))

    run = Run.open(directory)
    run.close()
    run.say, transfers = say, run.files
    if run.obstacle:
        raise LaunchError(f"the nodes of {run.name} cannot be reached from here: {run.obstacle}.")
    if not transfers.submissions:
        say(f"{run.name} has all its files already, since its job writes them there")
        return 0
    if give_up:
        return _give_up(run, transfers)
    with showing(transfers.progress, console):
        outcome = transfers.pull(run.state.report, patterns)
    assert outcome
    if run.state.has_ended:
        run.collect()
    if not outcome.has_a_match and not outcome.unreached:
        say(f"no file of {run.name} matches {' '.join(patterns)}")
        return 1
    if _is_short(outcome, bool(patterns)):
        return 1
    if transfers.tally.has_lost_files and not patterns:
        say(f"{run.name} lacks whatever was only on a disk that is gone")
        return 1
    if transfers.tally.given_up_to >= run.start.number:
        say(f"nothing more is fetched, because {run.name} has given up the files on its nodes")
    elif not any(version.kind != "folder" for version in outcome.fetched.values()):
        say(f"{run.name} has {'those' if patterns else 'all the'} files that its job has finished")
    return 0


def _is_short(outcome: Outcome, is_selective: bool) -> bool:
    if outcome.failed or outcome.unreadable or outcome.room is not None:
        return True
    if not outcome.is_final and outcome.unreached:
        return True
    return not is_selective and bool(outcome.gone or (outcome.is_final and outcome.lacks_a_disk))


def _give_up(run: Run, transfers: Transfers) -> int:
    if not run.state.has_ended:
        raise LaunchError(f"{run.name} is {run.state.name}. End it with `launch cancel` first.")
    transfers.give_up()
    run.collect()
    transfers.say(f"{run.name} does without the files that are only on its nodes")
    return 0
