"""Offers `hydra/launcher=launch`. setup.py installs this file as hydra_plugins/rank_launcher.py.

Every Hydra app imports it, so it imports nothing that Hydra has not, until it is chosen.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

# It is open to any key, so that none needs a `+`. `launch` checks them, and knows its plugins' too.
_SETTINGS = DictConfig(
    {"_target_": "hydra_plugins.rank_launcher.Launch", "_recursive_": False},
    flags={"struct": False},
)
ConfigStore.instance().store("launch", _SETTINGS, group="hydra/launcher", provider="launch")


class Launch(Launcher):
    def __init__(self, **settings: Any) -> None:
        """The settings are read later, from each trial's own config."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        from launcher.hydra_plugin.batch import Batches

        self.batches = Batches(hydra_context, task_function, config)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return self.batches.launch(job_overrides, initial_job_idx)
