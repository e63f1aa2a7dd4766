"""A training program under one of the tools that people use inside a rank: `tools.py NAME`.

It prints what the tool has found, which must be what it finds under plain `python`.
"""

import collections
import contextlib
import json
import os
import re
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, batch):
        return self.layer(batch).relu()


def step(size=2):
    loss = model(torch.ones(size, 4)).sum()
    loss.backward()
    dist.all_reduce(loss.detach(), async_op=True).wait()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def train():
    for _ in range(3):
        step()
    dist.all_gather_object([None], "a name")
    dist.barrier()


def let_the_observer_work():
    """It is asked about once a second, in a thread of its own."""
    time.sleep(2.2)


def wait_until_gloo_is_idle():
    """Its threads free a collective's tensors after the call has returned. If Python is exiting by
    then, the process aborts, under plain `python` too."""
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has ended
            while "(pt_gloo_runloop) R" in (thread / "stat").read_text():
                time.sleep(0.01)


def profiler():
    from torch.profiler import ExecutionTraceObserver, _ExperimentalConfig, profile, schedule

    # torch 2.13 writes freed memory as the name of a module that is imported while it profiles,
    # under plain `python` too. So have its first use import what it needs.
    with profile():
        step()
    options = dict.fromkeys(
        ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules"), True
    )
    with profile(**options, experimental_config=_ExperimentalConfig(verbose=True)) as profiled:
        train()
        let_the_observer_work()
    profiled.export_chrome_trace(f"{folder}/trace.json")
    profiled.export_stacks(f"{folder}/stacks.txt")
    with open(f"{folder}/trace.json") as file:
        events = json.load(file)["traceEvents"]
    python = [event for event in events if event.get("cat") == "python_function"]
    names = collections.Counter(event["name"] for event in python)
    print(
        sorted(
            each
            for each in names.items()
            if re.search(r"\btools.py|optim|_answer", each[0]) and "0x" not in each[0]
        )
    )
    print(sorted((e.key, e.count, e.flops) for e in profiled.key_averages() if "::" in e.key))

    observer = ExecutionTraceObserver().register_callback(f"{folder}/execution.json")
    phases = schedule(wait=1, warmup=1, active=2)
    with profile(**options, schedule=phases, execution_trace_observer=observer) as profiled:
        for _ in range(4):
            step()
            profiled.step()
    print(sorted((e.key, e.count) for e in profiled.key_averages() if "Step" in e.key))


def compiled():
    from torch._dynamo.convert_frame import FRAME_COMPILE_COUNTER as compilations
    from torch._dynamo.utils import counters

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    def with_breaks(batch):
        batch = batch.sin()
        dist.barrier()
        dist.all_reduce(batch)
        dist.all_reduce(batch, async_op=True).wait()
        dist.gather(batch, [batch + 0])
        return batch.cos()

    functions = (
        (lambda size: torch.compile(step, backend=backend)(size)),
        (lambda size: torch.compile(with_breaks, backend=backend)(torch.ones(size))),
        (lambda size: torch.compile(whole, backend=backend, fullgraph=True)(torch.ones(size))),
    )
    for function in functions:
        print([function(size).sum().item() for size in (2, 2, 3, 4, 4)])
        print(len(graphs), "graphs;", dict(compilations), dict(counters["stats"]))
        breaks = collections.Counter()
        for reason, count in counters["graph_break"].items():
            breaks[reason.partition("\n")[0]] += count
        print(sorted(breaks.items()))
    print(*graphs)


def whole(batch):
    batch = batch + 1
    dist.all_reduce(batch)
    return batch * 2


def exported():
    class Summing(Model):
        def forward(self, batch):
            return whole(super().forward(batch))

    shapes = {"batch": {0: torch.export.Dim("size")}}
    for strict in (False, True):
        example = (torch.ones(2, 4),)
        program = torch.export.export(Summing(), example, dynamic_shapes=shapes, strict=strict)
        print(program.graph_module.code, program.range_constraints)

    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            print(getattr(function, "__name__", function), end=" ")
            return function(*args, **kwargs or {})

    with Calls():
        dist.all_reduce(torch.ones(1))


def c_profile():
    import cProfile
    import pstats

    with cProfile.Profile() as profiled:
        train()
        let_the_observer_work()
    stats = pstats.Stats(profiled).stats
    for (file, _, name), (*calls, _, _, callers) in sorted(stats.items()):
        if file == __file__ or "sleep" in name:
            print(name, calls, sorted(caller for _, _, caller in callers))
    print([name for _, _, name in stats if name in ("_serve", "_answer", "_pulse")])


def covered():
    import coverage

    measured = coverage.Coverage(data_file=None)
    with measured.collect():
        train()
    data = measured.get_data()
    print({os.path.basename(file): sorted(data.lines(file)) for file in data.measured_files()})


def traced():
    import threading

    seen, threads = [], set()

    def trace(frame, event, argument):
        threads.add(threading.get_ident())
        if frame.f_code.co_filename == __file__:
            seen.append((event, frame.f_lineno))
            return trace

    getattr(threading, "settrace_all_threads", sys.settrace)(trace)
    train()
    let_the_observer_work()
    getattr(threading, "settrace_all_threads", sys.settrace)(None)
    print(len(threads), seen)


def debugged():
    import io
    import pdb

    commands = "tbreak step\ncontinue\nnext\nnext\nnext\nnext\np size\nwhere\nreturn\ncontinue\n"
    pdb.Pdb(stdin=io.StringIO(commands), stdout=sys.stdout, nosigint=True).runcall(train)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = os.environ.get("LAUNCH_RANK_DIR", ".")
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters())
    globals()[sys.argv[1]]()
    print(model.module.layer.weight.tolist())
    wait_until_gloo_is_idle()
    dist.destroy_process_group()
