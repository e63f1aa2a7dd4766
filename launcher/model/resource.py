"""What an accelerator's plugin tells a backend about its devices."""

from dataclasses import field

from launcher.model.light import dataclass


@dataclass(frozen=True)
class Resource:
    """What schedulers call a kind of device."""

    slurm: str | None = None
    """Its GRES."""
    kubernetes: str | None = None
    node_labels: dict[str, str] = field(default_factory=dict)
    """Those that a Kubernetes node must have."""
    lacking: str = ""
    """What the user has to set before those labels can be known."""
    pool_label: str = ""
    """If a job needs a whole group of Kubernetes nodes to itself: the label that names a group."""
    not_on_kubernetes: str = ""
    """Why this job cannot run there, and what to change."""
