"""Runs in each rank of a trial of `hydra/launcher=launch`: has the app run that one trial where it
would have begun its sweep. launcher/hydra_plugin/trial.py is the other end."""

from __future__ import annotations

import atexit
import json
import os
import pickle
import sys
from datetime import datetime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from launcher.hookspecs import Observer

_MARK = "++hydra.launcher._is_a_trial_=true"


def install(observer: Observer) -> None:
    loss = "the app cannot be run as a trial"
    observer.on_import("hydra._internal.hydra", lambda module: _attach(module, observer), loss)


def _attach(module: Any, observer: Observer) -> None:
    """`module` is hydra._internal.hydra."""
    from hydra.core import utils
    from hydra.core.config_store import ConfigStore
    from omegaconf import DictConfig, open_dict

    facts = json.loads(os.environ["LAUNCH_HYDRA_TRIAL"])
    # The app's config names our launcher, which this node's Python need not have.
    stand_in = DictConfig(
        {"_target_": "hydra_plugins.rank_launcher.Launch"}, flags={"struct": False}
    )
    ConfigStore.instance().store("launch", stand_in, group="hydra/launcher", provider="launch")

    original = module.Hydra.multirun
    calls: dict[str, int] = {}
    wanted, count = facts["call"]

    def multirun(
        self: Any, config_name: str | None, task_function: Any, overrides: Any, **options: Any
    ) -> Any:
        if _MARK not in overrides:  # another app, which the trial has started
            return original(self, config_name, task_function, overrides, **options)
        name = getattr(task_function, "__qualname__", "")
        calls[name] = calls.get(name, 0) + 1
        if (name, calls[name]) == (wanted, count):
            atexit.unregister(fail)
            run(self, config_name, task_function, [word for word in overrides if word != _MARK])
        elif calls.get(wanted, 0) < count:  # the app's other calls have sweeps of their own
            atexit.unregister(fail)
            atexit.register(fail)
        return None

    def fail() -> None:
        print(
            f"launch: this trial is call {count} of {wanted}, which the app has not made in this "
            "rank. Each rank runs the app again, so it must make the same calls each time.",
            file=sys.stderr,
        )
        sys.stdout.flush()
        os._exit(1)

    def run(self: Any, config_name: str | None, task_function: Any, overrides: Any) -> None:
        is_first = os.environ["RANK"] == "0"
        if not is_first:
            utils._save_config = lambda *args, **kwargs: None
        _stop_the_clock(facts)
        config = self.config_loader.load_configuration(config_name, overrides, module.RunMode.RUN)
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = facts["number"]
            config.hydra.sweep.dir = _on_this_node(facts, observer)
            config.hydra.sweep.subdir = facts["subdir"]
        outcome = module.run_job(
            hydra_context=module.HydraContext(self.config_loader, module.Callbacks(config)),
            task_function=task_function,
            config=config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
        )
        value = outcome.return_value  # which raises what the app has raised
        if is_first:
            _send_back(value, observer)

    module.Hydra.multirun = multirun


def _stop_the_clock(facts: dict[str, Any]) -> None:
    """`${now:...}` is the same in all ranks and attempts, and in the sweep."""
    from omegaconf import OmegaConf

    def now(pattern: str) -> Any:
        submitted = datetime.fromtimestamp(facts["time"])
        return facts["times"].get(pattern) or submitted.strftime(pattern)

    OmegaConf.register_new_resolver("now", now, use_cache=True, replace=True)


def _on_this_node(facts: dict[str, Any], observer: Observer) -> str:
    """A folder in the project is in this node's copy of the project. One outside it stays where it
    is only if that is a volume, since the node's own disk may end with the job."""
    folder: str = facts["dir"]
    if folder.startswith(facts["cwd"] + os.sep):
        return os.path.join(os.getcwd(), os.path.relpath(folder, facts["cwd"]))
    if not facts.get("is_not_fetched"):
        return folder
    if _is_on_a_volume(folder):
        observer.notice(f"Hydra's output stays in {folder} on the nodes, and is not fetched")
        return folder
    observer.notice(f"{folder} is on no volume here, so Hydra's output goes to RUN_DIR/multirun")
    return os.path.join(os.environ["LAUNCH_RUN_DIR"], "multirun")


def _is_on_a_volume(folder: str) -> bool:
    mount = os.path.realpath(folder)
    while not os.path.ismount(mount):
        mount = os.path.dirname(mount)
    return mount not in ("/", "/tmp")


def _send_back(value: object, observer: Observer) -> None:
    """Most sweeps never look at the value, so one that cannot travel does not fail the trial."""
    try:
        data = pickle.dumps(value)
    except Exception as error:
        observer.notice(f"the sweeper gets None, as the app's value cannot be pickled: {error}")
        return
    with open(os.path.join(os.environ["LAUNCH_LOG_DIR"], "result.pkl"), "wb") as file:
        file.write(data)
