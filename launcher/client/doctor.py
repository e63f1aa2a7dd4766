"""The part of `launch doctor` that needs no job."""

from launcher.node.checkup import can_run_a_job, findings

__all__ = ["can_run_a_job", "findings"]
