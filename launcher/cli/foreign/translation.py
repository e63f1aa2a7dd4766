"""What another launcher's command line comes to, and the readings that both launchers need."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher.errors import LaunchError
from launcher.hookspecs import Accelerator
from launcher.model.schema import Config
from launcher.registry import installed
from launcher.worker.debug import swallow

HIGHEST_PORT = 65535


@dataclass
class Translation:
    torchrun: dict[str, str]
    """The flags with which torchrun would start the same ranks."""
    keys: dict[str, Any] = field(default_factory=dict)
    """Overrides, for what torchrun has no flag for."""
    variables: dict[str, str] = field(default_factory=dict)
    """For every rank, as literal text."""
    first_devices: dict[str, str] = field(default_factory=dict)
    """The variables that show a machine's first devices. A scheduler may have given those away."""
    first_arguments: list[str] = field(default_factory=list)
    """They go between the script and its own arguments."""
    is_torchruns_command: bool = False
    """Whether `$` in the script's arguments is filled in, as torchrun does."""


def whole_number(value: object, name: str, least: int = 1, most: int = 10**7) -> int:
    if not re.fullmatch(r"-?[0-9]{1,9}", str(value)) or not least <= int(str(value)) <= most:
        raise LaunchError(
            f"{name} cannot be {repr(value)[:80]}. Give a whole number from {least} to {most:,}."
        )
    return int(str(value))


@dataclass(frozen=True)
class Devices:
    """Those of this machine. Both launchers count them where the command is typed."""

    accelerator: Accelerator
    count: int

    @classmethod
    def here(cls, environ: Mapping[str, str]) -> "Devices":
        registry = installed()
        for name in registry.providers["accelerator"]:
            accelerator = registry.accelerator(name)
            if accelerator.shared:
                continue
            with swallow(Exception):  # a broken plugin breaks only the jobs that name it
                if found := accelerator.discover(Config(), environ).devices:
                    return cls(accelerator, len(found))
        return cls(registry.accelerator("cuda"), 0)  # such as a login node, for GPUs elsewhere

    def showing_only(self, ids: Sequence[object]) -> dict[str, str]:
        return self.accelerator.confine([str(each) for each in ids])
