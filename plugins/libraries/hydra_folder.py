"""Runs in each rank: gives a Hydra app an output folder that belongs to the run.

Hydra's default is named after the second in which a process starts. So trials that start together
share one, the ranks of one job may not, and no restart finds it again.
"""

from __future__ import annotations

import functools
import itertools
import os
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from launcher.hookspecs import Observer

_LOSS = "Hydra's output folder is not put in the run directory"
_DEFAULTS = {
    "run": "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep": "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}",
}
_NOW = r"""\$\{now:\s*['"]?([^${}'"]*?)['"]?\s*\}"""
_TIME_IN_AN_ID = r"-(\d{8}-\d{6})-[\da-f]{8}$"
_BY_TIME = ".by-time"
_FIX = "Give the app 'hydra.run.dir=${oc.env:LAUNCH_RUN_DIR}/outputs'"


def install(observer: Observer) -> None:
    def attach(module: Any) -> None:
        original = module.Hydra.compose_config

        @functools.wraps(original)
        def compose_config(self: Any, *args: Any, **kwargs: Any) -> Any:
            config = original(self, *args, **kwargs)
            # Only an app that is about to run asks for this. `hydra.compose` does not.
            if kwargs.get("with_log_configuration"):
                with observer.relying(_LOSS):
                    is_a_multirun = kwargs["run_mode"].name == "MULTIRUN"
                    _place(config.hydra, "sweep" if is_a_multirun else "run", observer)
            return config

        module.Hydra.compose_config = compose_config

    observer.on_import("hydra._internal.hydra", attach, _LOSS, is_optional=True)
    if "LAUNCH_HYDRA_TRIAL" in os.environ:  # it gets the folder that its sweep has chosen
        from . import hydra_trial  # now, since warm start stops at an import that Hydra's makes

        hydra_trial.install(observer)


def _place(settings: Any, kind: str, observer: Observer) -> None:
    from omegaconf import OmegaConf

    written = str(OmegaConf.to_container(settings[kind], resolve=False)["dir"])  # type: ignore[index, call-overload]
    is_typed = any(f"hydra.{kind}.dir=" in word for word in settings.overrides.hydra)
    trial = os.environ.get("LAUNCH_TRIAL")
    if written == _DEFAULTS[kind] and not is_typed:
        top = "${oc.env:LAUNCH_RUN_DIR}/" + written.partition("/")[0]
        _set_folder(settings, kind, f"{top}/{_own_name(settings.job.name)}")
    elif "${now:" in written:
        folder = _as_at_the_start(written.rstrip("/"))
        folder += f"-job{trial}" if trial else ""
        # All the apps of a shell script now see one time, so they are counted together.
        folder += _own_name(_BY_TIME).removeprefix(_BY_TIME)
        _set_folder(settings, kind, folder)
        if "${now:" in folder and os.environ.get("WORLD_SIZE", "1") != "1":
            problem = "is named after the time, so the ranks may each get another"
            observer.notice(f"the Hydra app's own output folder {problem}. {_FIX}")
    elif trial and "${" not in written and not is_typed:
        observer.notice(f"the Hydra app's config has every trial write to {written}. {_FIX}")


def _as_at_the_start(folder: str) -> str:
    """With the time at which the run was submitted in place of each `${now:...}`. The run's id has
    that, whatever a node's clock and time zone are. With an id of the user's, nothing changes."""
    from datetime import datetime

    found = re.search(_TIME_IN_AN_ID, os.environ.get("LAUNCH_RUN_ID", ""))
    try:
        submitted = datetime.strptime(found[1] if found else "", "%Y%m%d-%H%M%S")
    except ValueError:
        return folder
    return re.sub(_NOW, lambda now: submitted.strftime(now[1]), folder)


def _set_folder(settings: Any, kind: str, folder: str) -> None:
    settings[kind].dir = folder
    if kind == "sweep":  # Hydra composes the config of each of its jobs anew, from the overrides
        quoted = folder.replace("'", "\\'")
        settings.overrides.hydra.append(f"hydra.sweep.dir='{quoted}'")


def _own_name(app: str) -> str:
    """A shell script may run one app several times. Each rank counts those runs for itself, and
    from 1 in each attempt, so that all come to the same folders."""
    app = app.replace("/", "_")
    for count in itertools.count(1):
        name = app if count == 1 else f"{app}-{count}"
        mark = f"{os.environ['LAUNCH_RANK_DIR']}/.hydra-{os.environ.get('RANK')}-{name}"
        try:
            os.close(os.open(mark, os.O_CREAT | os.O_EXCL, 0o644))
            break
        except FileExistsError:
            continue
    return name
