"""The sbatch script and the srun command, as pure functions of the job."""

import math
import re
import shlex
from typing import Any

from launcher.hookspecs import Job, LaunchError

from .options import Options

UNSEEN = 97
"""The exit code of a job whose node cannot see the run directory."""


def log_file(job: Job) -> str:
    return f"{job.run_dir}/slurm.log"


def _flags(options: dict[str, Any]) -> list[str]:
    flags = []
    for key, value in options.items():
        if value is not None and value is not False:
            flags.append(f"--{key}" if value is True else f"--{key}={value}")
    return flags


def _named(given: dict[str, Any]) -> dict[str, Any]:
    for key in given:
        if not re.fullmatch(r"-{0,2}[a-z][\w-]+", key):
            raise LaunchError(f"{key!r} is not the long name of a Slurm option, like mail-type.")
    return {key.lstrip("-").replace("_", "-"): value for key, value in given.items()}


def _processes(job: Job) -> int | None:
    topology, count = job.config.topology, job.config.accelerator.count
    if isinstance(topology.processes_per_node, int):
        return topology.processes_per_node
    return max(1, count // topology.devices_per_process) if count else None


def _gpus(job: Job, options: Options) -> object:
    if options.gpus or job.config.accelerator.name != "cuda":
        return options.gpus
    if {"gres", "gpus", "gpus-per-node"} & _named(options.sbatch).keys():
        return None
    if not (processes := _processes(job)):
        raise LaunchError(
            "with processes_per_node=auto, Slurm must be told how many GPUs to give each node. "
            "Set accelerator.count or backend.gpus."
        )
    return processes * job.config.topology.devices_per_process


def sbatch_flags(job: Job, options: Options) -> list[str]:
    processes, gpus = _processes(job), _gpus(job, options)
    # Slurm may send the warning a minute early, and at once if the job has less time than that.
    warning = min(options.warning, (options.time or math.inf) / 4)
    wanted = {
        "job-name": job.config.job.name,
        "nodes": job.config.topology.nodes.replace(":", "-"),
        "ntasks-per-node": 1,
        "cpus-per-task": processes and processes * options.cpus_per_process,
        "gres": gpus and f"gpu:{gpus}",
        "partition": options.partition,
        "account": options.account,
        "qos": options.qos,
        "time": options.time and math.ceil(options.time / 60),
        "mem": options.memory,
        "constraint": options.constraint,
        "exclusive": options.exclusive or processes is None,
        "signal": f"B:USR1@{math.ceil(warning)}" if warning else None,
        "requeue" if options.max_requeues else "no-requeue": True,
        "no-kill": job.config.topology.min_nodes < job.config.topology.max_nodes,
        "output": "/dev/null",  # the script opens the log, so % and \ in its path stay text
    }
    return _flags(wanted | _named(options.sbatch))


def command_line_flags(job: Job, options: Options) -> list[str]:
    """An #SBATCH line cannot hold a line break."""
    return [flag for flag in sbatch_flags(job, options) if not flag.isprintable()]


def srun_command(job: Job, options: Options, inside: dict[str, Any] | None = None) -> list[str]:
    limits = job.config.timeouts
    elastic = job.config.topology.min_nodes < job.config.topology.max_nodes
    wanted = {
        "ntasks-per-node": 1,
        "kill-on-bad-exit": 0,  # the agents settle among themselves how a job ends
        "no-kill": elastic,
        "wait": 0 if elastic else math.ceil(limits.heartbeat + limits.shutdown + 30),
        "export": "ALL",
    }
    flags = _flags(wanted | (inside or {}) | _named(options.srun))
    return ["srun", *flags, *options.wrapper, *job.agent_command]


def _directive(flag: str) -> str:
    name, equals, value = flag.partition("=")
    if not re.fullmatch(r"[\w@%+=:,./-]*", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {name}{equals}{value}"


def setup_lines(options: Options) -> list[str]:
    return ["set -e", *options.setup, "set +e"] if options.setup else []


def batch_script(job: Job, options: Options) -> str:
    quote = shlex.quote
    directives = [_directive(flag) for flag in sbatch_flags(job, options) if flag.isprintable()]
    lines = [
        "#!/bin/bash",
        *directives,
        f"exec >>{quote(log_file(job))} 2>&1 || exit {UNSEEN}",
        f"warning={quote(job.warning_file)}",
        f"requeue={quote(job.requeue_file)}",
        f'[ "${{SLURM_RESTART_COUNT:-0}}" -le {options.max_requeues} ] || exit 1',
        'rm -f "$warning" "$requeue"',
        "trap ': >\"$warning\"; warned=1' USR1",
        "trap 'stopped=1' TERM",
        *setup_lines(options),
        'export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}"',
        f"{shlex.join(srun_command(job, options))} &",
        "# A signal cuts `wait` short, so wait until srun has really gone.",
        'step=$!; until wait "$step"; status=$?; ! kill -0 "$step" 2>/dev/null; do :; done',
        "# After a TERM, it is Slurm that decides whether the job runs again.",
        'if [ -n "$warned" ] && [ -z "$stopped" ] && [ -e "$requeue" ]; then',
        '    scontrol requeue "$SLURM_JOB_ID"',
        "fi",
        'exit "$status"',
    ]
    return "\n".join(lines) + "\n"
