"""`launch [OVERRIDES] [-- COMMAND]`: run a job or a sweep."""

import importlib.metadata

from launcher.cli import arguments as command_line
from launcher.cli.session import Session
from launcher.client import starting
from launcher.planning.survey import Shortage


def main(arguments: list[str]) -> int:
    switches = (*command_line.SWITCHES_OF_A_RUN, "--help", "-h", "--version")
    invocation = command_line.parse(arguments, switches)
    if "--version" in invocation.switches:
        print(f"launch {importlib.metadata.version('rank-launcher')}")
        return 0
    if not arguments or invocation.switches & {"--help", "-h"}:
        from launcher.cli.help import USAGE

        print(USAGE)
        return 0 if arguments else 2
    if invocation.completion_for:
        from launcher.cli import completion

        return completion.main([invocation.completion_for])
    if invocation.hydra.shows_config:
        print(invocation.config_text(), end="")
        return 0
    jobs = [job for _, job in invocation.jobs()]
    try:
        for job in jobs:
            starting.check(job)
    except Shortage as shortage:
        raise command_line.with_ways_out(shortage, arguments) from None
    if jobs[0].config.job.watch:
        from launcher.cli.watch import watch

        return watch(jobs[0], invocation.file, lambda: invocation.jobs()[0][1])
    if "--multirun" not in invocation.switches:
        return Session().single(jobs[0])
    from launcher.cli import sweep
    from launcher.client.sweeps import Claim, check_folders

    check_folders(jobs)
    folder = sweep.new(jobs)
    return sweep.run(folder, Claim(folder), dict(enumerate(jobs)))
