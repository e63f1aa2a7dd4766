"""The sbatch script and the srun command, as pure functions of the job."""

import dataclasses
import math
import os
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from launcher.hookspecs import Config, Job, LaunchError, shipping

from . import files, pyxis
from .options import Options

UNSEEN = 97
"""The exit code of a job whose node cannot see the run directory."""
_OF_ONE_TASK = (
    "SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_GPU SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK "
    "SLURM_CPUS_PER_GPU SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND"
)
"""srun reads these, and would give the agent one task's share of its node."""
_CPU_OPTIONS = {"cpus-per-gpu", "cpus-per-task", "mincpus"}
_GPU_OPTIONS = {"gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "tres-per-task"}
_EITHER_PYTHON = (
    '"$1" -c "import launcher, psutil" 2>/dev/null && [ -e "$2" ] || shift 2; exec "$1" "$2" "$0"'
)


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


def _gres(job: Job, options: Options) -> str | None:
    if options.gpus:
        return f"gpu:{options.gpus}"
    if not job.resource.slurm or {"gres", *_GPU_OPTIONS} & _named(options.sbatch).keys():
        return None
    if not (processes := _processes(job)):
        raise LaunchError(
            "with processes_per_node=auto, Slurm must be told how many GPUs to give each node. "
            "Set accelerator.count or backend.gpus."
        )
    count = job.config.devices_for(processes)
    return f"{job.resource.slurm}:{count}" if count else None


def has_one_cpu_for_each_rank(config: Config, options: Options) -> bool:
    is_whole_node = options.exclusive or config.topology.processes_per_node == "auto"
    is_left_to_slurm = {"exclusive", *_CPU_OPTIONS} & _named(options.sbatch).keys()
    return options.cpus_per_process == 1 and not (is_whole_node or is_left_to_slurm)


def sbatch_flags(job: Job, options: Options) -> list[str]:
    processes, given = _processes(job), _named(options.sbatch)
    if "array" in given:
        raise LaunchError(
            "backend.sbatch.array would run several jobs in one run directory. Use --multirun, "
            "which submits a sweep as an array."
        )
    cpus = processes and processes * options.cpus_per_process
    # Slurm may send the warning a minute early, and at once if the job has less time than that.
    warning = min(options.warning, (options.time or math.inf) / 4)
    least, most = job.config.topology.min_nodes, job.config.topology.max_nodes
    spares = job.config.topology.spares
    wanted = {
        "job-name": job.config.job.name,
        "nodes": least + spares if least == most else f"{least + spares}-{most + spares}",
        "ntasks-per-node": 1,
        "cpus-per-task": None if "cpus-per-gpu" in given else cpus,
        "gres": _gres(job, options),
        "partition": options.partition,
        "account": options.account,
        "qos": options.qos,
        "time": options.time and math.ceil(options.time / 60),
        "mem": options.memory,
        "constraint": options.constraint,
        "exclusive": options.exclusive or processes is None,
        "signal": f"B:USR1@{math.ceil(warning)}" if warning else None,
        "requeue" if options.max_requeues else "no-requeue": True,
        "no-kill": least < most + spares,
        "output": "/dev/null",  # the script opens the log, so % and \ in its path stay text
    }
    return _flags(wanted | given | _export(job, given))


def _export(job: Job, given: dict[str, Any]) -> dict[str, str]:
    """By default sbatch passes on every variable. Where it is told not to, it is given the names
    of those that the job forwards, and takes their values from its own environment."""
    asked = str(given.get("export") or os.environ.get("SBATCH_EXPORT") or "ALL")
    names = sorted(shipping.forwarded(job.config.job, os.environ))
    if not names or "ALL" in asked.upper().split(","):
        return {}
    kept = [] if asked.upper() in ("NONE", "NIL") else [asked]
    return {"export": ",".join([*kept, *names])}


def array_flags(jobs: Sequence[Job], options: Options) -> list[str]:
    return [*sbatch_flags(jobs[0], options), f"--array=0-{len(jobs) - 1}%{options.max_parallel}"]


def agent_copy(job: Job, options: Options) -> str | None:
    """Where to put a copy of `launch` for a container that may have only its own Python."""
    srun = _named(options.srun)
    is_contained = options.wrapper or pyxis.is_used(srun) or "container" in srun
    if not is_contained or job.config.job.python == sys.executable:
        return None
    return f"{job.run_dir if job.config.run.dir else os.path.dirname(job.run_dir)}/.agents"


def _agent(job: Job, options: Options) -> list[str]:
    if not (folder := agent_copy(job, options)):
        return job.agent_command
    *ours, argument = job.agent_command
    theirs = [str(job.config.job.python), shipping.unpacked_agent(folder)]
    return ["sh", "-c", _EITHER_PYTHON, argument, *ours, *theirs]


def _srun(job: Job, options: Options, inside: dict[str, Any]) -> list[str]:
    """Shell lines, with those of the setup. The last runs one agent on each node."""
    limits = job.config.timeouts
    can_lose_nodes = job.config.topology.min_nodes < job.config.topology.all_nodes
    wanted = {
        "ntasks-per-node": 1,
        "whole": True,
        "cpu-bind": "none",
        "kill-on-bad-exit": 0,  # the agents settle among themselves how a job ends
        "no-kill": can_lose_nodes,
        "wait": 0 if can_lose_nodes else math.ceil(limits.heartbeat + job.config.time_to_stop + 30),
        "export": "ALL",
    }
    given = _named(options.srun)
    if pyxis.is_used(given):
        given["container-mounts"] = pyxis.mounts(job, given, agent_copy(job, options))
    srun = shlex.join(["srun", *_flags(wanted | inside | given)])
    before, agent = _setup(options), [*options.wrapper, *_agent(job, options)]
    if node_keys := {key for role in job.config.roles.values() for key in role.node_keys}:
        # In a variable, because setup lines can hold secrets, and anyone can read a command line.
        before = [
            *(() if "setup" in node_keys else before),
            "read -r -d '' LAUNCH_ON_A_NODE <<'END_OF_WHAT_EACH_NODE_RUNS'",
            _by_kind_of_node(job, options, has_setup="setup" in node_keys),
            "END_OF_WHAT_EACH_NODE_RUNS",
            "export LAUNCH_ON_A_NODE",
        ]
        agent = ["bash", "-c", 'eval "$LAUNCH_ON_A_NODE"']
    return [
        *before,
        "# The agent gets all that the job has on its node. Ranks may still read the count.",
        "count=${SLURM_CPUS_PER_TASK:+env SLURM_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK}",
        f'unset {_OF_ONE_TASK} "${{!SLURM_CPU_BIND@}}"',
        f"{srun} $count {shlex.join(agent)}",
    ]


def _by_kind_of_node(job: Job, options: Options, has_setup: bool) -> str:
    """Shell that runs the setup lines of the node that it is on, and then its agent."""
    # The others would wait for a node that had only exited.
    say_so = 'export LAUNCH_CANNOT_START="$launch_doing failed with exit code $?. See slurm.log."'
    on_exit = f"{say_so}; exec {shlex.join(job.agent_command)}"
    lines = ["unset LAUNCH_ON_A_NODE", f"trap {shlex.quote(on_exit)} EXIT"]
    lines.append('case "$SLURM_PROCID" in')
    for nodes, own in job.kinds_of_node():
        changed = {key: own.config.backend.extra.get(key, []) for key in ("setup", "wrapper")}
        theirs = dataclasses.replace(options, **changed)
        lines.append(f"{'|'.join(map(str, nodes))})")
        whose = f"in the role {', '.join(own.config.roles_here)}"
        if has_setup:
            lines += [f"launch_doing='{whose}, backend.setup'", *_setup(theirs)]
        lines.append(f"launch_doing='{whose}, backend.wrapper'")
        lines.append(f"exec {shlex.join([*theirs.wrapper, *_agent(own, theirs)])};;")
    return "\n".join([*lines, "esac"])


def _directive(flag: str) -> str:
    name, equals, value = flag.partition("=")
    if not re.fullmatch(r"[\w@%+=:,./-]*", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {name}{equals}{value}"


def _header(flags: list[str]) -> list[str]:
    """An #SBATCH line cannot hold a line break, so such a flag is only on the command line."""
    lines = ["#!/bin/bash", *(_directive(flag) for flag in flags if flag.isprintable())]
    if names := sorted(name for name in os.environ if re.fullmatch(r"SBATCH_\w+", name)):
        lines.append(f"# For anything that is not set above, sbatch reads {', '.join(names)}.")
    return lines


def _setup(options: Options) -> list[str]:
    return ["set -e", *options.setup, "set +e"] if options.setup else []


def step(job: Job, options: Options, inside: dict[str, Any]) -> str:
    """For an allocation that we are already in."""
    *before, srun = _srun(job, options, inside)
    return "\n".join([*before, f"exec {srun}\n"])


def array(jobs: Sequence[Job], options: Options) -> str:
    lines = [
        *_header(array_flags(jobs, options)),
        "scripts=(",
        *(f"    {shlex.quote(files.script_file(job))}" for job in jobs),
        ")",
        f'[ -r "${{scripts[SLURM_ARRAY_TASK_ID]}}" ] || exit {UNSEEN}',
        'exec bash "${scripts[SLURM_ARRAY_TASK_ID]}"',
    ]
    return "\n".join(lines) + "\n"


def batch(job: Job, options: Options) -> str:
    quote, needed = shlex.quote, job.config.topology.min_nodes + job.config.topology.spares
    *before, srun = _srun(job, options, {})
    lines = [
        *_header(sbatch_flags(job, options)),
        f"exec >>{quote(files.log_file(job))} 2>&1 || exit {UNSEEN}",
        "element=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}",
        "launch_id=${element:-$SLURM_JOB_ID}",
        f"launch_owner={quote(f'{job.own_dir}/{files.OWNER}')}",
        f"launch_finished={quote(f'{job.own_dir}/{files.FINISHED}')}",
        f"warning={quote(job.warning_file)}",
        f"requeue={quote(job.requeue_file)}",
        "# An sbatch that timed out can take effect after it was repeated. Only one job may run.",
        '(set -C; echo "$launch_id" >"$launch_owner") 2>/dev/null',
        'if [ -s "$launch_owner" ] && [ "$(cat "$launch_owner")" != "$launch_id" ]; then',
        '    echo "launch: job $launch_id does nothing, as job $(cat "$launch_owner") came first"',
        "    exit 1",
        "fi",
        f'echo "{files.START_LINE}${{SLURM_RESTART_COUNT:-0}}"',
        'rm -f "$warning" "$requeue" "$launch_finished"',
        f'[ "${{SLURM_RESTART_COUNT:-0}}" -le {options.max_requeues} ] || exit 1',
        "trap ': >\"$warning\"; warned=1' USR1",
        "trap 'stopped=1' TERM",
        *before,
        f"{srun} &",
        "# A signal cuts `wait` short, so wait until srun has really gone.",
        'step=$!; until wait "$step"; status=$?; ! kill -0 "$step" 2>/dev/null; do :; done',
        "# After a TERM, it is Slurm that decides whether the job runs again.",
        '[ -z "$stopped" ] || exit "$status"',
        '[ -e "$requeue" ] || { echo "$status" >"$launch_finished"; exit "$status"; }',
        'if [ -s "$requeue" ]; then # it lists the nodes that were left out',
        """    scontrol show job "$launch_id" | sed -n 's/.* ExcNodeList=\\([^ (]*\\).*/\\1/p' |""",
        '        xargs -r scontrol show hostnames | sort -u - "$requeue" -o "$requeue"',
        """    left=$(sinfo -hN -p "$SLURM_JOB_PARTITION" -o %N | grep -cvxFf "$requeue")""",
        f'    [ "$left" -ge {needed} ] || exit "$status"',
        "    # Only a pending job can be changed. It cannot start before this script has ended.",
        "    trap '' TERM",
        '    scontrol requeue "$launch_id" &&',
        '        scontrol update JobId="$launch_id" ExcNodeList="$(paste -sd, "$requeue")"',
        'elif [ -n "$warned" ]; then',
        '    scontrol requeue "$launch_id"',
        "fi",
        'exit "$status"',
    ]
    return "\n".join(lines) + "\n"
