"""Tell one cluster from another. Clusters often share home folders, and each counts its own ids."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import commands


@dataclass(frozen=True)
class Cluster:
    choice: str = ""
    """What `--clusters` has to be given to reach it. Empty for this machine's own."""
    name: str = ""
    """Its ClusterName. Empty if it could not be asked."""
    controllers: tuple[str, ...] = ()

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> "Cluster":
        return cls(stored["choice"], stored["name"], tuple(stored["controllers"]))

    def dump(self) -> dict[str, Any]:
        return {"choice": self.choice, "name": self.name, "controllers": list(self.controllers)}

    def __str__(self) -> str:
        if not self.name:
            return self.choice or "the cluster"
        return f"the cluster {self.name} (controller {', '.join(self.controllers)})"

    def is_same(self, other: "Cluster") -> bool:
        """The name is not enough: many clusters keep the one from an example's slurm.conf."""
        return self.name == other.name and bool(set(self.controllers) & set(other.controllers))


def flags(choice: str) -> list[str]:
    """What a Slurm command needs to reach the cluster with this `Cluster.choice`."""
    return [f"--clusters={choice}"] if choice else []


def identify(choice: str, patiently: bool = False) -> Cluster:
    """Ask a cluster who it is. If it does not say, the result has no name."""
    call = commands.call_patiently if patiently else commands.call
    text = call("scontrol", *flags(choice), "show", "config").out
    name = re.search(r"(?m)^ClusterName\s*= (\S+)", text)
    if not name:
        return Cluster(choice)
    controllers = re.findall(r"(?m)^SlurmctldHost\[\d+\]\s*= ([^\s(]+)", text)
    return Cluster(choice, name[1], tuple(controllers))


def choices(sbatch_flags: list[str]) -> list[str]:
    """Each cluster to which sbatch may give a job. Empty if they cannot be listed."""
    asked = os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS") or ""
    for flag in sbatch_flags:
        name, _, value = flag.partition("=")
        if name in ("--cluster", "--clusters"):
            asked = value
    if asked == "all":
        return []
    return asked.split(",")
