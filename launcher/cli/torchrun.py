"""torchrun's flags, as overrides."""

import os
import re
import string
from collections.abc import Mapping
from typing import Any

from launcher.config.overrides import Override
from launcher.errors import LaunchError, suggest
from launcher.model import values

_SWITCHES = ("standalone", "module", "no-python", "run-path", "virtual-local-rank")
_DIRECT = {
    "nnodes": "topology.nodes",
    "max-restarts": "restart.max",
    "role": "job.env.ROLE_NAME",
    "log-dir": "run.root",
    "local-addr": "topology.address",
    "shutdown-timeout": "timeouts.shutdown",
    "signals-to-handle": "job.stop_signals",
}
# Flags that we honour with some values only. We notice a rank's exit at once, and start ranks as
# commands, so the monitor interval and the start method have nothing left to decide.
_ONLY = {
    "rdzv-backend": ("static", "c10d"),
    "start-method": ("spawn", "fork", "forkserver"),
    "event-log-handler": ("null",),
    "logs-specs": ("default",),
    "numa-binding": ("node",),
    "print-completion": ("bash", "zsh"),
}
_INSTEAD = {
    "rdzv-backend": "Use c10d: launch hosts its own store, and needs no etcd.",
    "event-log-handler": "Events are in events.jsonl, and plugins can listen to them.",
    "logs-specs": "Route logs with the logs.* keys.",
    "numa-binding": "Use node, which binds each rank to the CPUs near its GPU.",
    "print-completion": "There are scripts for bash and zsh.",
}
FLAGS = (
    *_SWITCHES, *_DIRECT, *_ONLY, "nproc-per-node", "rdzv-endpoint", "rdzv-id", "rdzv-conf",
    "monitor-interval", "redirects", "tee", "local-ranks-filter", "duplicate-stdout-filters",
    "duplicate-stderr-filters", "node-rank", "master-addr", "master-port",
    "log-line-prefix-template", "exit-barrier-timeout",
)  # fmt: skip
_SHORT = {"-m": "module", "-r": "redirects", "-t": "tee"}
_RDZV_CONF = {
    "join_timeout": "timeouts.init",
    "timeout": "timeouts.init",
    "last_call_timeout": "timeouts.settle",
    "read_timeout": "timeouts.heartbeat",
    "heartbeat_timeout": "timeouts.heartbeat",
    "is_host": "store.serve",
}


class Flags:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.environ = environ
        self.given: dict[str, str] = {}
        self.inherited = {
            name: value
            for name in FLAGS
            if (value := environ.get(f"PET_{name.upper().replace('-', '_')}"))
            and not (name in _SWITCHES and value == "0")
            and name != "print-completion"
        }

    def names_program(self, word: str) -> bool:
        known = self.given or self.inherited
        return bool(known or os.path.exists(word) or word.endswith(".py") or "/" in word)

    def take(self, words: list[str]) -> bool:
        """Remove a flag, with its value, from the front. False if it is none of torchrun's."""
        word = words[0]
        if word[:2] in _SHORT:
            name, value = _SHORT[word[:2]], word[2:].removeprefix("=") or None
        else:
            spelt, equals, text = word.partition("=")
            start = spelt.removeprefix("--").replace("_", "-")
            matches = [start] if start in FLAGS else [f for f in FLAGS if f.startswith(start)]
            if not matches:
                return False
            if len(matches) > 1:
                meanings = ", ".join(f"--{flag}" for flag in matches)
                raise LaunchError(f"there is no flag {spelt}. Write one in full: {meanings}.")
            name, value = matches[0], text if equals else None
        del words[0]
        if name in _SWITCHES and value is not None:
            raise LaunchError(f"--{name} takes no value. Write it alone.")
        if name not in _SWITCHES and value is None and not words:
            raise LaunchError(f"--{name} needs a value. Put one after it.")
        self.given[name] = "1" if name in _SWITCHES else words.pop(0) if value is None else value
        return True

    def translate(self, command: list[str]) -> tuple[list[Override], list[str]]:
        flags = self.inherited | self.given
        for name, allowed in _ONLY.items():
            if flags.get(name, allowed[0]) not in allowed:
                if name != "rdzv-backend" or "standalone" not in flags:
                    fix = _INSTEAD.get(name) or suggest(flags[name], allowed)
                    raise LaunchError(f"--{name}={flags[name]} cannot be honoured. {fix}")
        keys: dict[str, Any] = {
            key: flags[name] for name, key in _DIRECT.items() if flags.get(name)
        }
        keys["accelerator.shortage"] = "share"  # torchrun does not count devices
        if "shutdown-timeout" not in flags and "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in self.environ:
            keys["timeouts.shutdown"] = self.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]
        if "numa-binding" in flags:
            keys["accelerator.bind_cpus"] = True
        if "virtual-local-rank" in flags:
            keys |= {"accelerator.visibility": "own", "job.env.LOCAL_RANK": "0"}
            if "CUDA_VISIBLE_DEVICES" not in self.environ:
                keys["job.env.CUDA_VISIBLE_DEVICES"] = "${local_rank}"
        try:
            values.duration(flags.get("monitor-interval", 1))
            # A node whose ranks have finished stays until the job ends, so there is no barrier.
            values.duration(flags.get("exit-barrier-timeout", 1))
            keys |= _processes(flags) | _rendezvous(flags) | _logs(flags, self.environ)
        except ValueError as error:
            raise LaunchError(f"cannot read torchrun's flags: {error}") from None
        if command:
            # torchrun fills this in with string.Template, which also turns $$ into $.
            own = {"local_rank": values.placeholder("local_rank")}
            command = [command[0], *(string.Template(w).safe_substitute(own) for w in command[1:])]
            if "no-python" in flags and "run-path" not in flags:
                if "module" in flags:
                    raise LaunchError("--no-python and --module exclude each other. Drop one.")
                keys["job.interpret"] = False
            elif "module" in flags and "run-path" not in flags:
                command = ["-m", *command]
            elif not command[0].endswith(".py"):
                command = ["-u", *command]  # a Python script, whatever it is called
        return [Override(key, value) for key, value in keys.items()], command


def _processes(flags: dict[str, str]) -> dict[str, Any]:
    count = flags.get("nproc-per-node")
    if count == "xpu":
        raise LaunchError("--nproc-per-node=xpu cannot be honoured. Give the number of devices.")
    if count in ("cpu", "gpu", "npu"):
        return {"accelerator": count.replace("gpu", "cuda"), "topology.processes_per_node": "auto"}
    return {} if count is None else {"topology.processes_per_node": count}


def _rendezvous(flags: dict[str, str]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    pairs = (part.partition("=") for part in flags.get("rdzv-conf", "").split(",") if part.strip())
    settings = {name.strip(): value.strip() for name, _, value in pairs}
    if {"keep_alive_interval", "keep_alive_max_attempt"} & settings.keys():
        interval = values.duration(settings.pop("keep_alive_interval", 5))
        tries = values.integer(settings.pop("keep_alive_max_attempt", 3))
        keys["timeouts.heartbeat"] = interval * tries
    for name, value in settings.items():
        if name in _RDZV_CONF:
            keys[_RDZV_CONF[name]] = value
        elif (name, value) != ("store_type", "tcp"):
            known = ", ".join([*_RDZV_CONF, "keep_alive_interval", "keep_alive_max_attempt"])
            raise LaunchError(f"--rdzv-conf {name} cannot be honoured. These can: {known}.")
    if "standalone" in flags:
        return keys
    if flags.get("rdzv-id"):
        keys["run.id"] = flags["rdzv-id"]
    static = flags.get("rdzv-backend", "static") == "static"
    many = values.node_range(flags.get("nnodes", 1)) != "1"
    if endpoint := flags.get("rdzv-endpoint"):
        has_port = re.search(r":\d+$", endpoint)
        keys["store.endpoint"] = endpoint if has_port else f"{endpoint}:29400"
    elif static and ("master-port" in flags or (many and "master-addr" in flags)):
        host = flags.get("master-addr", "127.0.0.1").strip("[]")
        keys["store.endpoint"] = f"[{host}]:{flags.get('master-port', 29500)}"
    if static and many and "store.endpoint" in keys and "node-rank" in flags:
        keys["topology.node_rank"] = flags["node-rank"]
    elif static and many and "node-rank" in flags:
        keys |= {"store.endpoint": "127.0.0.1:29500", "topology.node_rank": flags["node-rank"]}
    if "store.endpoint" in keys:
        keys["store.endpoint"] = values.meeting_point(keys["store.endpoint"])
    return keys


def _prefix(flags: dict[str, str], environ: Mapping[str, str]) -> str:
    """torchrun's template as one for logs.prefix, which has ${rank} and ${local_rank} too."""
    template = (
        flags.get("log-line-prefix-template")
        or environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        or "[${role_name}${local_rank}]:"
    )
    # The console fills in the rest later, so a literal $ has to stay doubled.
    role = flags.get("role", "default").replace("$", "$$")
    kept = string.Template(template.replace("$$", "$$$$"))
    return kept.safe_substitute(role_name=role, hostname="${host}")


def _logs(flags: dict[str, str], environ: Mapping[str, str]) -> dict[str, Any]:
    hidden, teed = (values.routes(flags.get(name) or "0") for name in ("redirects", "tee"))
    only = [values.integer(n) for n in flags.get("local-ranks-filter", "").split(",") if n]

    def streams(routes: list[tuple[range, int]], rank: int) -> int:
        return next((mask for ranks, mask in routes if rank in ranks), 0)

    def shown(rank: int) -> int:
        return 0 if only and rank not in only else 3 & ~streams(hidden, rank) | streams(teed, rank)

    named = {rank for ranks, _ in hidden + teed if len(ranks) < 1000 for rank in ranks} | {*only}
    parts = [f"{rank}:{shown(rank)}" for rank in sorted(named)]
    routing = ",".join([*parts, f"*:{shown(values.MAX_PROCESSES_PER_NODE)}"])
    keys: dict[str, Any] = {"logs.prefix": ""}
    if routing != "*:3":
        keys |= {"logs.console": routing, "logs.by": "local_rank"}
    if any(mask for _, mask in teed):
        keys["logs.prefix"] = _prefix(flags, environ)
    for stream in ("stdout", "stderr"):
        if text := flags.get(f"duplicate-{stream}-filters"):
            patterns = text.replace(",,", "\0").split(",")
            keys[f"logs.filter_{stream}"] = [each.replace("\0", ",") for each in patterns]
    return keys
