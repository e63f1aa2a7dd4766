"""`launch [OVERRIDES] [-- COMMAND]`: run a job or a sweep."""

import importlib.metadata

from launcher.cli import arguments as command_line
from launcher.cli.session import Session
from launcher.client import starting
from launcher.errors import LaunchError
from launcher.planning.survey import Shortage


def main(arguments: list[str]) -> int:
    invocation = command_line.parse(arguments, ("--multirun", "--help", "-h", "--version"))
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
    if "--multirun" not in invocation.switches:
        return Session().single(jobs[0])
    folders = [job.run_dir for job in jobs if job.config.run.dir]
    if len(set(folders)) < len(folders):
        raise LaunchError("the jobs of a sweep cannot share run.dir. Set run.root instead.")
    from launcher.cli import sweep
    from launcher.client.sweeps import Claim

    folder = sweep.new(jobs)
    return sweep.run(folder, Claim(folder), dict(enumerate(jobs)))
