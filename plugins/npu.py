"""accelerator=npu: Huawei Ascend, through torch_npu and HCCL."""

import math
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.hookspecs import (
    Accelerator,
    Config,
    Device,
    Frame,
    Inventory,
    LaunchError,
    Limit,
    Provider,
    RankEvidence,
    Resource,
    Slot,
    hookimpl,
    option,
)

DEV = Path("/dev")
VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"
_HCCL_PORTS = 32  # HCCL takes a run of ports that starts at HCCL_IF_BASE_PORT
_ERROR_HANDLING = ("TORCH_HCCL_ASYNC_ERROR_HANDLING", "HCCL_ASYNC_ERROR_HANDLING")
_TIME_TO_DUMP = 60  # a watchdog that dumps sleeps for its heartbeat timeout before it aborts


@dataclass(frozen=True)
class Options:
    connect_timeout: Limit = option(None, "NPU: `HCCL_CONNECT_TIMEOUT`, from 120 s to 2 h.")
    exec_timeout: Limit = option(
        None, "NPU: `HCCL_EXEC_TIMEOUT`; by default 90% of `timeouts.barrier`."
    )
    event_timeout: Limit = option(None, "NPU: `HCCL_EVENT_TIMEOUT`; must exceed `exec_timeout`.")


def _seconds(value: float | None) -> int | None:
    return None if value is None else math.ceil(value)


def _exec_timeout(settings: Options, barrier: float | None) -> float | None:
    """HCCL has to give up before torch's watchdog does, or it writes no log of its own."""
    return settings.exec_timeout or (barrier and max(1, math.floor(0.9 * barrier)))


def _logical_ids() -> list[str]:
    if shutil.which("npu-smi"):
        try:
            command = ["npu-smi", "info", "-m"]
            table = subprocess.run(command, capture_output=True, timeout=60).stdout.decode(
                "latin-1"
            )
        except (OSError, subprocess.TimeoutExpired):
            table = ""
        # NPU ID, Chip ID, Chip Logic ID; the last is "-" for a board's controller.
        if found := re.findall(r"(?m)^\s*\d+\s+\d+\s+(\d+)\s", table):
            return sorted(set(found), key=int)
    files = [path for path in DEV.glob("davinci*") if path.name[7:].isdecimal()]
    return [str(index) for index in range(len(files))]


class Npu(Accelerator):
    name = "npu"
    summary = "Ascend NPUs, with HCCL's timeouts, ports and flight recorder."
    unit = "NPU"
    device_type = "npu"
    options = Options
    timeout_errors = r"Watchdog caught collective operation timeout|EI0002|EI0006|ERR02011"
    peer_errors = r"(?i)suspect remote error"

    def discover(self, config: Config, environ: Mapping[str, str]) -> Inventory:
        if not (present := _logical_ids()):
            return Inventory(missing="neither npu-smi nor /dev/davinci* shows an NPU")
        return self._visible(present, environ)

    def imagine(self, config: Config, environ: Mapping[str, str], count: int) -> Inventory:
        return self._visible([str(index) for index in range(count)], environ)

    def _visible(self, present: list[str], environ: Mapping[str, str]) -> Inventory:
        if VISIBLE not in environ:
            return Inventory(tuple(map(Device, present)))
        devices = []
        # As torch_npu reads it: up to the first thing that is not a known id or a comma.
        for entry in re.split(r"[^0-9,]", environ[VISIBLE])[0].split(","):
            if entry not in present or Device(entry) in devices:
                break
            devices.append(Device(entry))
        return Inventory(tuple(devices), missing=f"{VISIBLE} is {environ[VISIBLE]!r}")

    def check(self, config: Config) -> None:
        settings = self.settings(config)
        running = _exec_timeout(settings, config.timeouts.barrier)
        if settings.event_timeout and running and settings.event_timeout <= running:
            raise LaunchError("accelerator.event_timeout must exceed exec_timeout. Raise it.")
        if settings.connect_timeout and not 120 <= settings.connect_timeout <= 7200:
            raise LaunchError(
                "HCCL takes accelerator.connect_timeout from 120 s to 2 h. Change it."
            )

    def confine(self, ids: Sequence[str]) -> dict[str, str]:
        return {VISIBLE: ",".join(sorted(ids, key=int))}

    def resource(self, config: Config) -> Resource:
        return Resource(kubernetes="huawei.com/Ascend910")

    def ports(self, config: Config, processes: int) -> int:
        return _HCCL_PORTS

    def env(self, slot: Slot) -> dict[str, str]:
        config, recorder = slot.config, slot.config.flight_recorder
        settings, dumping = self.settings(config), recorder.enabled and recorder.dump_on_timeout
        watched = recorder.enabled and (dumping or recorder.pipe or recorder.heartbeat)
        heartbeat = recorder.heartbeat or (_TIME_TO_DUMP if dumping else None)
        variables = {
            "HCCL_IF_BASE_PORT": slot.node.ports[self.name][0],
            "HCCL_CONNECT_TIMEOUT": _seconds(settings.connect_timeout),
            "HCCL_EXEC_TIMEOUT": _seconds(_exec_timeout(settings, config.timeouts.barrier)),
            "HCCL_EVENT_TIMEOUT": _seconds(settings.event_timeout),
            "TORCH_HCCL_TRACE_BUFFER_SIZE": recorder.size if recorder.enabled else 0,
            "TORCH_HCCL_DUMP_ON_TIMEOUT": int(dumping),
            "TORCH_HCCL_DEBUG_INFO_TEMP_FILE": f"{slot.dump_dir}/rank_",
            "TORCH_HCCL_DEBUG_INFO_PIPE_FILE": f"{slot.dump_dir}/hccl_" if recorder.pipe else None,
            "TORCH_HCCL_ENABLE_MONITORING": int(bool(watched)),  # its thread writes the dumps
            "TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC": _seconds(heartbeat),
            "TORCH_HCCL_ENABLE_TIMING": 1 if recorder.timing else None,
        }
        if not any(name in slot.inherited for name in _ERROR_HANDLING):
            variables |= dict.fromkeys(_ERROR_HANDLING, 1)  # releases differ in which they read
        env = slot.defaults(variables)
        if config.accelerator.visibility == "own":
            env[VISIBLE] = ",".join(sorted((device.id for device in slot.devices), key=int))
        return env

    def read_dump(self, path: Path) -> RankEvidence | None:
        """The Python stacks beside a dump. The dump itself has torch's format."""
        if not (name := re.search(r"(\d{1,6})_py_traceback$", path.name)):
            return None
        threads = re.split(r"(?m)^thread ", path.read_text(errors="replace"))
        main = next((thread for thread in threads if "MainThread" in thread[:40]), threads[-1])
        found = re.findall(r'File "(.*)", line (\d{1,9}), in (.*)(?:\n {4}(.*))?', main)
        frames = tuple(
            Frame(file, int(line), function, not re.search(r"-packages/|/lib/python", file), source)
            for file, line, function, source in found
        )
        return RankEvidence(int(name[1]), stack=frames)


@hookimpl
def launch_providers() -> list[Provider]:
    return [Npu()]
