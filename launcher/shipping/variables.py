"""Which of the client's variables go to ranks on other machines: `job.forward_env`."""

import fnmatch
from collections.abc import Iterable, Mapping

from launcher.model.schema import Config, Program

_OF_THIS_MACHINE = """
    PATH HOME USER LOGNAME SHELL PWD OLDPWD SHLVL _ HOSTNAME TMPDIR DISPLAY LD_* PYTHONPATH
    PYTHONHOME PYTHON_EXEC VIRTUAL_ENV* CONDA_* SSH_* XDG_* DBUS_* SLURM_* KUBERNETES_*
    JOB_COMPLETION_INDEX *_VISIBLE_DEVICES BASH_FUNC_*
"""
"""A pattern passes over these, which would mislead another machine. Their own names do not."""
_OURS = "LAUNCH_*"
_WELL_KNOWN = """
    HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_ENDPOINT WANDB_API_KEY WANDB_PROJECT WANDB_ENTITY WANDB_MODE
    WANDB_BASE_URL COMET_API_KEY NEPTUNE_API_TOKEN MLFLOW_TRACKING_URI MLFLOW_TRACKING_TOKEN
    CLEARML_API_ACCESS_KEY CLEARML_API_SECRET_KEY AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY
    AWS_SESSION_TOKEN KAGGLE_KEY NCCL_DEBUG TORCH_DISTRIBUTED_DEBUG
"""


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def forwarded(program: Program, environ: Mapping[str, str]) -> dict[str, str]:
    """Without those that `job.env` sets or unsets, which no node needs to be told."""
    found = {}
    for name, value in environ.items():
        if name in program.env or _matches(name, [_OURS]):
            continue
        is_matched = _matches(name, program.forward_env)
        is_portable = not _matches(name, _OF_THIS_MACHINE.split())
        if name in program.forward_env or (is_matched and is_portable):
            found[name] = value
    return found


def left_behind(config: Config, environ: Mapping[str, str]) -> list[str]:
    """Well-known variables that are set here, and that the job says nothing about. Setup lines and
    patches count, since they may give the ranks a value of their own."""
    settled = {*forwarded(config.job, environ), *config.job.env}
    names = [name for name in _WELL_KNOWN.split() if environ.get(name) and name not in settled]
    return [name for name in names if name not in repr(config.backend.extra)]


def not_set(program: Program, environ: Mapping[str, str]) -> list[str]:
    """Those that `job.forward_env` asks for by their whole name, in vain."""
    names = [name for name in program.forward_env if name.isidentifier()]
    return [name for name in names if name not in environ and name not in program.env]
