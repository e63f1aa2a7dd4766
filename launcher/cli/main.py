"""Pick the subcommand, and turn bad input into one message."""

import gc
import importlib
import os
import sys

from launcher.client import local
from launcher.errors import LaunchError

SUBCOMMANDS = {
    "plan": "Show what would run, and start nothing.",
    "status": "Say how a run is doing.",
    "top": "Show what each rank of a running job is doing.",
    "logs": "Print or follow a run's output.",
    "report": "Print a run's verdict again, or write it as a web page.",
    "cancel": "End a run.",
    "dump": "Collect stacks and flight-recorder dumps from a running job.",
    "profile": "Draw the slow ranks of a running job beside the rest, as flame graphs.",
    "analyze": "Give a verdict from flight-recorder dumps, ours or anyone's.",
    "doctor": "Check that this machine can run jobs.",
    "list": "List recipes and plugins.",
    "completion": "Print a shell completion script.",
}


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
    finally:
        gc.freeze()  # spares the interpreter its last collections
        local.dismiss_early_agent()
