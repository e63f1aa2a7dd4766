"""Runs inside ranks: connects torch to the job's store, and torch's recorder to the observer.

docs/inside-a-rank.md lists all that this replaces. Each part is attached by itself, so that a
release of torch which has changed costs that part alone, and a line on the console.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from launcher.hookspecs import Observer

_NO_COLLECTIVES = "torch's collectives are not seen, so a wait is judged by the ranks' stacks alone"
_NO_REDIRECTION = (
    "torch finds the store by itself, so store=file and store=hash have no effect, and a script "
    "that picks its own port may wait in vain"
)
_SHARED_KEYS = "a second init_process_group may read the addresses of the first"
_NO_STEPS = "optimizer steps are not counted"
_UNSEEN_GRAPHS = "collectives inside CUDA graphs are not noticed"


def install(observer: Observer) -> None:
    from . import captured, compiler, ddp
    from .collectives import Collectives
    from .loader import Loader
    from .meeting import Meeting
    from .pace import Pacer

    meeting, pacers = Meeting(observer), list[Pacer]()

    def observe(c10d: Any) -> None:
        observer.imported("torch")
        package = sys.modules["torch.distributed"]
        with observer.relying("a script cannot host a TCPStore on MASTER_PORT"):
            meeting.share_port()
        with observer.relying(_SHARED_KEYS):
            meeting.separate_groups(c10d)
        with observer.relying(ddp.LOSS):
            ddp.Passes(observer).watch(package.Reducer)

        collectives = Collectives(observer, c10d, meeting)
        collectives.wrap_all(package)
        # It puts functions of its own in the place of some of ours.
        observer.on_import("torch_npu", lambda npu: collectives.wrap_all(c10d, package))
        probe, graphs = collectives.probe, collectives.probe.graphs
        observer.probes.append((probe.progress, probe.operations))
        observer.released = collectives.groups.are_all_freed

        pacer = Pacer(observer, probe)
        collectives.after_init.append(pacer.begin)
        observer.on_import("torch.optim.optimizer", pacer.count_optimizer_steps, _NO_STEPS)
        pacers.append(pacer)
        observer._sampler.loader = Loader()
        observer.on_import("torch.cuda.graphs", lambda m: graphs.watch(m.CUDAGraph), _UNSEEN_GRAPHS)
        observer.on_import(
            "torch.accelerator.graphs",
            lambda module: graphs.watch(module.Graph),
            _UNSEEN_GRAPHS,
            is_optional=True,
        )
        with observer.relying("waits in symmetric memory are not noticed"):
            graphs.watch_symmetric_memory(sys.modules["torch._C._distributed_c10d"])

    observer.on_import("torch.distributed.distributed_c10d", observe, _NO_COLLECTIVES, blinds=True)
    observer.on_import("torch.distributed.rendezvous", meeting.redirect, _NO_REDIRECTION)
    observer.on_import("torch._dynamo.eval_frame", compiler.skip_our_frames, compiler.LOSS)
    if os.environ.get("LAUNCH_CHECK_TRAINING"):
        from . import checks

        observer.on_import(
            "torch", lambda _: checks.Checks(observer, *pacers).attach(), checks.LOSS
        )
    observer.on_late_import |= dict.fromkeys(captured.CAPTURING, captured.capture_default_group)
    observer.holders += ["torch.distributed.distributed_c10d", *captured.CAPTURING]
    observer._hide_from_coverage(__name__.rpartition(".")[0])
    observer.compilers += ["torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py"]
