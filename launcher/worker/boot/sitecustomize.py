"""Python imports this at start-up, because the plan puts this folder on PYTHONPATH."""

import os
import sys


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]

    def run_the_hidden_one() -> None:
        ours = sys.modules.pop(__name__)
        try:
            __import__("sitecustomize")
        except Exception as error:
            sys.modules[__name__] = ours
            if not (isinstance(error, ImportError) and error.name == "sitecustomize"):
                raise

    is_template = "LAUNCH_TEMPLATE" in os.environ
    try:
        package = type(sys)("_launch_worker")
        package.__path__ = [os.path.dirname(os.readlink(here) if os.path.islink(here) else here)]
        sys.modules[package.__name__] = package
        start = __import__("_launch_worker.start", fromlist=["start"]).start
    except Exception:
        if is_template:
            os._exit(1)  # going on would run the script in a process that is no rank
        run_the_hidden_one()
    else:
        start(run_the_hidden_one)


_boot()
