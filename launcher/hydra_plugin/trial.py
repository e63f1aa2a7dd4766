"""Turn a trial of a Hydra app into a job, whose ranks run the app's own command line again.

So all that the app does before `@hydra.main`, such as registering resolvers, happens in each rank
too. plugins/libraries/hydra_trial.py then has it run the one trial instead of a sweep.
"""

import copy
import dataclasses
import glob
import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, filter_overrides
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from launcher import embedded
from launcher.config.interpolate import escape
from launcher.config.overrides import Override
from launcher.errors import LaunchError
from launcher.model.job import Job
from launcher.model.schema import GROUPS

VARIABLE = "LAUNCH_HYDRA_TRIAL"
_OURS = "hydra.launcher."
_MARK = "++hydra.launcher._is_a_trial_=true"
"""Ends the ranks' command line. Other Hydra apps that they start inherit only the variable."""

Call = tuple[str, int]
"""The name of the app's function, and how often the app has called it, this time included."""


def _as_typed(config: DictConfig, kind: str) -> list[str]:
    """The overrides for the `task` or for `hydra`. Iterating would fill in their `${...}`."""
    words: Any = OmegaConf.to_container(config.hydra.overrides[kind], resolve=False)
    return list(words)


class Trial:
    def __init__(
        self, context: HydraContext, sweep: DictConfig, overrides: Sequence[str], number: int
    ) -> None:
        self.context, self.sweep = context, sweep
        self.overrides, self.number = list(overrides), number
        self.config = context.config_loader.load_sweep_config(sweep, self.overrides)
        with open_dict(self.config):
            self.config.hydra.job.id = self.config.hydra.job.num = number
        before = HydraConfig.instance().cfg
        HydraConfig.instance().set_config(self.config)  # for `${hydra:...}`
        try:
            self.hydra_config = HydraConfig.instance().cfg
            self.folder = str(self.config.hydra.sweep.dir)
            self.subfolder = str(self.config.hydra.sweep.subdir)
            self.settings = self._settings()
        finally:
            HydraConfig.instance().cfg = before

    def _settings(self) -> list[Override]:
        tree: Any = OmegaConf.to_container(self.config.hydra.launcher, resolve=True)
        tree = {key: value for key, value in tree.items() if not key.startswith("_")}
        # For Hydra, `backend=slurm` and `backend.partition=a` replace each other. We need both.
        typed, replaced = [*_as_typed(self.sweep, "hydra"), *self.overrides], []
        for group in GROUPS:
            keys = [word for word in typed if word.lstrip("+").startswith(f"{_OURS}{group}.")]
            if keys and isinstance(tree.get(group), str):
                replaced += [word.lstrip("+").removeprefix(_OURS) for word in keys]
            elif keys and "name" not in tree[group]:
                name = self._without(keys).hydra.launcher.get(group)
                if isinstance(name, str):
                    tree[group]["name"] = name
        if tree.get("recipe") is None:
            tree.pop("recipe", None)
        return [*embedded.read_overrides(tree)[0], *embedded.read_overrides(replaced)[0]]

    def _without(self, words: Sequence[str]) -> DictConfig:
        sweep = copy.deepcopy(self.sweep)
        with read_write(sweep.hydra):
            sweep.hydra.overrides.hydra = [w for w in _as_typed(sweep, "hydra") if w not in words]
        others = [word for word in self.overrides if word not in words]
        return self.context.config_loader.load_sweep_config(sweep, others)

    def job(self, call: Call) -> Job:
        times = OmegaConf.get_cache(self.config).get("now", {})
        facts = {
            "call": call,
            "number": self.number,
            "cwd": os.getcwd(),
            "dir": self.folder,
            "subdir": self.subfolder,
            "time": time.time(),
            "times": {pattern: text for (pattern,), text in times.items()},
        }
        job = self._job_with(facts)
        if job.shipment and not os.path.abspath(self.folder).startswith(os.getcwd() + os.sep):
            job = self._job_with(facts | {"is_not_fetched": True})
        if job.config.roles or not job.config.job.observe:
            raise LaunchError(
                "a Hydra trial needs job.observe, and cannot have roles. Leave those keys out of "
                "hydra.launcher."
            )
        return dataclasses.replace(job, overrides=tuple(filter_overrides(self.overrides)))

    def _job_with(self, facts: Mapping[str, object]) -> Job:
        implied = {
            "job.name": escape(self.config.hydra.job.name),
            f"job.env.{VARIABLE}": escape(json.dumps(facts)),
        }
        return embedded.job_for(self._command(), self.settings, implied)

    def _command(self) -> list[str]:
        if not os.path.isfile(getattr(sys.modules["__main__"], "__file__", "")):
            raise LaunchError("each rank runs the Hydra app again, so it must be in a file.")
        for_hydra = _as_typed(self.sweep, "hydra")
        typed = {*_as_typed(self.sweep, "task"), *for_hydra}
        program = [word for word in sys.orig_argv[1:] if word not in typed]
        if not (program[0].startswith("-") or program[0].endswith(".py")):
            program.insert(0, sys.executable)  # a console script
        return [*program, *for_hydra, *self.overrides, _MARK]

    def blank_return(self, run_dir: Path | None = None) -> JobReturn:
        """All but the status and the value. Give the `run_dir` of one whose files were fetched."""
        task = copy.deepcopy(self.config)
        with read_write(task), open_dict(task):
            del task["hydra"]
        output = self._output_folder(run_dir)
        settings: Any = self.hydra_config
        with read_write(settings), read_write(settings.hydra):
            settings.hydra.runtime.output_dir = escape(output)
        return JobReturn(
            overrides=_as_typed(self.config, "task"),
            cfg=task,
            hydra_cfg=settings,
            working_dir=output if self.config.hydra.job.chdir else os.getcwd(),
            task_name=self.config.hydra.job.name,
        )

    def _output_folder(self, run_dir: Path | None) -> str:
        own = os.path.abspath(os.path.join(self.folder, self.subfolder))
        if run_dir is None or os.path.isdir(own):
            return own
        moved = run_dir / "multirun" / self.subfolder
        fetched = run_dir.glob(f"code/**/{glob.escape(os.path.relpath(own))}")
        return str(moved if moved.is_dir() else next(fetched, own))
