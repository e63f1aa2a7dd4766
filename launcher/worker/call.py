"""Run the function, or become the program, that `launcher.run` or `launcher.elastic` packed."""

from __future__ import annotations

import importlib.util
import os
import pickle
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CELLS = "cells.json"


def cells_in(folder: str) -> dict[str, list[str]]:
    """The source of the function in a `call` folder, by the names of its notebook cells and of
    those of its files that this machine lacks."""
    import json

    try:
        with open(os.path.join(folder, CELLS), "rb") as file:
            cells = dict(json.load(file))
        return {name: lines for name, lines in cells.items() if not os.path.exists(name)}
    except (OSError, ValueError):
        return {}


def _show_in_tracebacks(cells: dict[str, list[str]]) -> None:
    import linecache

    for name, lines in cells.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)


def _cloudpickle(callers_copy: str) -> Any:
    """The ranks' Python may have none of its own."""
    if importlib.util.find_spec("cloudpickle") is None:
        shipped = os.path.join(os.path.dirname(__file__), "../../../deps/cloudpickle/__init__.py")
        callers_copy = shipped if os.path.exists(shipped) else callers_copy
        spec: Any = importlib.util.spec_from_file_location("cloudpickle", callers_copy)
        sys.modules["cloudpickle"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["cloudpickle"])
    return importlib.import_module("cloudpickle")


def main(script: str, cloudpickle_file: str, needs: tuple[int, int] | None = None) -> None:
    if needs and needs != sys.version_info[:2]:
        raise RuntimeError(
            f"the function comes from Python {needs[0]}.{needs[1]}, and the ranks run "
            f"{sys.version.split()[0]}. Name the same version in job.python, or put the function "
            "in a module that the ranks can import."
        )
    folder = os.environ["LAUNCH_LOG_DIR"]
    rank = int(os.path.basename(folder))
    cloudpickle = _cloudpickle(cloudpickle_file)
    with open(os.path.join(os.path.dirname(script), "call.pkl"), "rb") as file:
        call = pickle.load(file)
    if os.path.exists(os.path.join(os.path.dirname(script), CELLS)):
        _show_in_tracebacks(cells_in(os.path.dirname(script)))
    os.environ.update(call.get("envs", {}).get(rank, {}))
    args = call["args"][rank] if isinstance(call["args"], dict) else call["args"]
    if "program" in call:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that
            signal.signal(number, signal.SIG_DFL)
        os.environ.pop("LAUNCH_OBSERVED", None)
        os.execvp(call["program"], [call["program"], *map(str, args)])
    value = call["function"](*args, **call.get("kwargs", {}))
    with open(os.path.join(folder, "result.pkl"), "wb") as result:
        try:
            cloudpickle.dump(value, result)
        except OSError:
            raise
        except Exception as error:
            problem = f"the value that rank {rank} returned cannot be pickled: {error}"
            raise pickle.PicklingError(problem) from None
