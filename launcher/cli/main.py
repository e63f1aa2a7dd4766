"""Pick the subcommand, and turn bad input into one message."""

import gc
import importlib
import os
import sys

from launcher.client import local
from launcher.errors import LaunchError

SUBCOMMANDS = {
    "plan": "Show what would run, and start nothing.",
    "check": "Rehearse a job for some steps, and say what is wrong with its training.",
    "resume": "Continue a run that has ended, or the trials of a sweep that did not succeed.",
    "status": "Say how a run is doing, or print a sweep's table.",
    "wait": "Wait for a run or a sweep to end, and exit with its code.",
    "top": "Show what each rank of a running job is doing.",
    "logs": "Print or follow a run's output.",
    "dump": "Collect stacks and flight-recorder dumps from a running job.",
    "profile": "Draw the slow ranks of a running job beside the rest, as flame graphs.",
    "pull": "Fetch the files that a job has written on its nodes.",
    "cancel": "End a run or a sweep.",
    "report": "Print a run's verdict again, or write it as a web page.",
    "runs": "List runs, the newest first.",
    "diff": "Show how two runs differ in config, code and versions.",
    "clean": "Remove old runs.",
    "analyze": "Give a verdict from flight-recorder dumps, ours or anyone's.",
    "doctor": "Check that this machine, or a backend's nodes, can run jobs.",
    "list": "List recipes and plugins.",
    "completion": "Print a shell completion script.",
    "help": "Explain a config key, a section of keys, or a subcommand.",
}


def _has_a_working_directory() -> bool:
    try:
        return bool(os.getcwd())
    except FileNotFoundError:
        return False


def main() -> int:
    gc.set_threshold(200_000)  # collecting what imports allocate would take a tenth of the start
    for fd in (0, 1, 2):  # if one is closed, the next file that we open would take its place
        try:
            os.fstat(fd)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    name, arguments = "run", sys.argv[1:]
    try:
        if arguments and arguments[0] in SUBCOMMANDS:
            name, *arguments = arguments
        elif arguments and arguments[0] not in ("-h", "--help", "--version"):
            os.getcwd()  # without one, the agent's Python would print its own error
            local.start_agent_early()
        code: int = importlib.import_module(f"launcher.cli.{name}").main(arguments)
        if sys.stdout:
            sys.stdout.flush()
        return code
    except LaunchError as error:
        print(f"launch: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except PermissionError as error:
        print(f"launch: may not use {error.filename}. Check its permissions.", file=sys.stderr)
        return 2
    except FileNotFoundError:
        if _has_a_working_directory():
            raise
        print("launch: this folder has been removed. `cd` to one that exists.", file=sys.stderr)
        return 2
    finally:
        gc.freeze()  # spares the interpreter its last collections
        local.dismiss_early_agent()
