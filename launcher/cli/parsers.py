"""What the subcommands that take plain arguments share."""

import argparse
from typing import NoReturn

from launcher.cli.main import SUBCOMMANDS
from launcher.errors import LaunchError

_LIVE = ("cancel", "dump", "top", "profile", "wait")


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, run_dir: bool = False) -> None:
        super().__init__(prog=f"launch {name}", description=SUBCOMMANDS[name])
        if run_dir:
            self.add_argument(
                "run",
                nargs="?",
                metavar="RUN_DIR",
                help="default: the run that is going on"
                if name in _LIVE
                else "default: the latest run",
            )

    def error(self, message: str) -> NoReturn:
        raise LaunchError(f"{message}. See `{self.prog} --help`.")
