"""Runs inside ranks: connects torch to the job's store, and torch's recorder to the observer."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from launcher.hookspecs import Observer


def install(observer: Observer) -> None:
    from . import captured, ddp
    from .collectives import Collectives
    from .meeting import Meeting
    from .pace import Pacer
    from .probe import Probe

    meeting = Meeting(observer)

    def observe(c10d: Any) -> None:
        observer.imported("torch")
        meeting.share_port()
        meeting.separate_groups(c10d)
        collectives = Collectives(observer, c10d, meeting)
        probe = Probe(observer, collectives)
        pacer = Pacer(observer, probe)
        collectives.after_init += [probe.say_if_unrecorded, pacer.begin]
        observer.on_import("torch.optim.optimizer", pacer.count_optimizer_steps)
        observer.probes.append((probe.progress, probe.operations))
        observer.released = collectives.groups.are_all_freed
        observer.on_import("torch.cuda.graphs", probe.graphs.watch)
        package = sys.modules["torch.distributed"]
        ddp.count_passes(observer, package.Reducer)
        collectives.wrap_all(package)
        # It puts functions of its own in the place of some of ours.
        observer.on_import("torch_npu", lambda npu: collectives.wrap_all(c10d, package))

    observer.on_import("torch.distributed.distributed_c10d", observe)
    observer.on_import("torch.distributed.rendezvous", meeting.redirect)
    observer.on_late_import |= dict.fromkeys(captured.CAPTURING, captured.capture_default_group)
    observer.holders += ["torch.distributed.distributed_c10d", *captured.CAPTURING]
    observer.compilers += ["torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py"]
