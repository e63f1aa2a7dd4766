"""accelerator=cpu"""

import os
from collections.abc import Mapping

from launcher.hookspecs import Accelerator, Config, Inventory, Provider, hookimpl


class Cpu(Accelerator):
    name = "cpu"
    summary = "No devices are assigned; processes_per_node=auto is one for each CPU."
    unit = "CPU"
    shared = True

    def discover(self, config: Config, environ: Mapping[str, str]) -> Inventory:
        usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        return self.imagine(config, environ, len(usable) or os.cpu_count() or 1)


@hookimpl
def launch_providers() -> list[Provider]:
    return [Cpu()]
