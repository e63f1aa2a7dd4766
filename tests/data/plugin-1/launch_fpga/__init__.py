"""An accelerator, a backend, a store, a framework, a recipe and a listener, for a made-up board."""

import json
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.hookspecs import (
    Accelerator,
    Backend,
    Config,
    Device,
    Framework,
    Inventory,
    Job,
    Provider,
    Slot,
    Status,
    StoreType,
    Submission,
    hookimpl,
    option,
)
from launcher.store import FileStore, Store


@dataclass(frozen=True)
class FpgaOptions:
    mhz: int = option(200, "FPGA: the clock rate.")


class Fpga(Accelerator):
    name = "fpga"
    summary = "FPGA boards, one for each file in $FPGA_DEV."
    unit = "board"
    options = FpgaOptions

    def discover(self, config: Config, environ: Mapping[str, str]) -> Inventory:
        folder = Path(environ.get("FPGA_DEV", "/dev/fpga"))
        boards = tuple(Device(path.name) for path in sorted(folder.glob("*")))
        return Inventory(boards, missing="" if boards else f"{folder} is empty")

    def env(self, slot: Slot) -> dict[str, str]:
        boards = ",".join(device.id for device in slot.devices)
        return {"FPGA_BOARDS": boards, "FPGA_MHZ": str(self.settings(slot.config).mhz)}


class NiceProcess(Submission):
    label = "the low-priority job"

    def __init__(self, command: list[str]) -> None:
        self.process = subprocess.Popen(command, start_new_session=True)

    def poll(self, soon: bool) -> Status:
        return Status("running" if self.process.poll() is None else "ended")

    def cancel(self) -> None:
        self.process.terminate()


class Nice(Backend):
    """The smallest backend. A real one would hand the same command to ssh or to a scheduler."""

    name = "nice"
    summary = "Run on this machine at low priority, outliving the terminal."
    remote = True

    def queues(self, job: Job) -> bool:
        return False

    def submit(self, job: Job, earlier: list[Submission]) -> Submission:
        return NiceProcess(["nice", *job.agent_command])


class Kept(StoreType):
    name = "kept"
    summary = "A file store that stays in the attempt's folder, to be looked at afterwards."

    def url(self, slot: Slot) -> str:
        return f"kept://{slot.attempt_dir}/store"

    def connect(self, url: str, timeout: float) -> Store:
        return FileStore(url.removeprefix("kept://"), timeout)


class Pmi(Framework):
    name = "pmi"
    summary = "Programs that read PMI_RANK and PMI_SIZE."

    def env(self, slot: Slot) -> dict[str, str]:
        return slot.defaults({"PMI_RANK": slot.rank, "PMI_SIZE": slot.world_size})


@hookimpl
def launch_providers() -> list[Provider]:
    return [Fpga(), Nice(), Kept(), Pmi()]


@hookimpl
def launch_recipes() -> Path:
    return Path(__file__).with_name("recipes")


@hookimpl
def launch_event(event: Mapping[str, Any]) -> None:
    if "FPGA_JOURNAL" in os.environ:
        with open(os.environ["FPGA_JOURNAL"], "a") as journal:
            print(json.dumps(event), file=journal)
