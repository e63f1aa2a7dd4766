"""`launch cancel`"""

from launcher.cli.parsers import Parser
from launcher.client.run import Run
from launcher.diagnosis.render import short


def main(arguments: list[str]) -> int:
    run = Run.find(Parser("cancel", run_dir=True).parse_args(arguments).run)
    name = short(run.directory.path)
    if run.is_over():
        print(f"{name} has already ended: {run.state()[0]}")
    elif run.cancel():
        print(f"{name}: {run.state()[0]}")
    else:
        print(f"{name} does not answer; it will stop when it reads the request")
        return 1
    return 0
