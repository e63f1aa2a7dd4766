"""Verdicts where calls return at once, through models of what older NCCL and HCCL record.

test_queued.py has the same for the recorder of newer releases, with no model.
"""

import json
import pickle
import re
from importlib import metadata
from pathlib import Path

import pytest
from harness import SUPPORT, line_of
from hypothesis import given, settings
from hypothesis import strategies as st
from recorders import Cluster, Recorder

from launcher.diagnosis import dumps
from launcher.plugins.npu import Npu
from launcher.plugins.torch import Torch, watchdog

WORLD = {"0": [0, 1, 2, 3]}
IMPORTS = {"PYTHONPATH": str(SUPPORT)}


def analyze(recorders, only_active=False):
    paths = [Path(f"dump_{recorder.rank}") for recorder in recorders]
    for path, recorder in zip(paths, recorders, strict=True):
        path.write_bytes(pickle.dumps(recorder.dump(only_active=only_active)))
    found, problems = dumps.read(paths, [Torch()])
    assert not problems
    return dumps.judge(found)[0]


def four(library="nccl", completed=50):
    recorders = [Recorder(rank, WORLD, library) for rank in range(4)]
    for recorder in recorders:
        for _ in range(completed):
            recorder.complete(recorder.collective("0"))
    return recorders


CLUSTERS = st.builds(
    Cluster, st.integers(2, 4), st.integers(3, 4), batched=st.booleans(),
    ahead=st.sampled_from([5, 12, 60]), size=st.sampled_from([130, 2000]),
)  # fmt: skip
WHEN = st.integers(12, 36)


@settings(max_examples=150)
@given(
    CLUSTERS,
    st.sampled_from(["hosts_stop", "views_freeze", "devices_stop"]),
    st.data(),
    st.booleans(),
)
def test_a_fault_anywhere_in_a_pipeline_is_named(cluster, fault, data, only_active):
    culprit = data.draw(st.sampled_from(cluster.world))
    cluster.run(**{fault: {culprit: data.draw(WHEN)}}, timing=fault == "devices_stop")
    cause = analyze(cluster.recorders, only_active)
    assert (cause.kind, cause.ranks) == ("hang", (culprit,)) and "network" not in cause.advice


@given(CLUSTERS, st.sampled_from(["hosts_stop", "views_freeze"]), st.data(), st.booleans())
def test_two_faults_in_one_stage_are_both_named(cluster, fault, data, only_active):
    when = data.draw(WHEN)
    cluster.run(**{fault: {0: when, 2: when}})
    assert analyze(cluster.recorders, only_active).ranks == (0, 2)


@given(CLUSTERS, st.booleans())
def test_a_pipeline_that_has_finished_is_healthy(cluster, only_active):
    assert analyze(cluster.run().recorders, only_active) is None


@pytest.mark.parametrize("batched", [False, True])
def test_hccl_without_names_or_peers(batched):
    cause = analyze(Cluster(2, 3, batched, library="hccl").run(hosts_stop={4: 20}).recorders)
    assert (cause.kind, cause.ranks) == ("hang", (4,)) and "group_name" not in str(cause.waiting)


@pytest.mark.parametrize("library", ["nccl", "hccl"])
def test_a_skipped_call_is_found_behind_hundreds_that_are_queued(library):
    recorders = four(library)
    for recorder in recorders:
        if recorder.rank != 2:
            recorder.collective("0", "broadcast", 1)
        for _ in range(300):
            recorder.collective("0")
    cause = analyze(recorders)
    assert (cause.kind, cause.ranks) == ("mismatch", (2,)) and "#51" in cause.summary


def test_a_device_that_hangs_unseen_gets_no_culprit_and_no_talk_of_networks():
    recorders = four()
    for recorder in recorders:
        recorder.collective("0")
    cause = analyze(recorders)
    assert not cause.certain and "flight_recorder.timing" in cause.advice
    assert cause.ranks == (0, 1, 2, 3) and "network" not in cause.advice


def test_groups_that_are_queued_in_different_orders():
    recorders = [Recorder(rank, WORLD | {"1": WORLD["0"]}) for rank in range(4)]
    for recorder in recorders:
        for group in "10" if recorder.rank == 3 else "01":
            recorder.collective(group)
    cause = analyze(recorders)
    assert (cause.kind, cause.ranks) == ("mismatch", (3,))


def test_a_gloo_dump_beside_each_nccl_dump_hides_nothing(launch):
    for recorder in four():
        if recorder.rank != 2:
            recorder.collective("0")
        barrier = recorder.entries[0] | {"profiling_name": "gloo:barrier", "state": "scheduled"}
        Path(f"nccl_rank_{recorder.rank}.json").write_text(json.dumps(recorder.dump()))
        Path(f"rank_{recorder.rank}.json").write_text(json.dumps({"entries": [barrier]}))
    shown = launch.cli("analyze", ".").out
    assert "rank 2 is stuck" in shown and "#51" in shown and " ago, at 20" in shown


PREFIX = "[rank2]:[E101 00:00:00.0 ProcessGroupNCCL.cpp:1] [PG ID 3 PG GUID 7(tp) Rank 2] "
ENDED = PREFIX + "Process group watchdog thread terminated with exception: "
TIMEOUT = (
    "[Rank 2] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE)"
)


@pytest.mark.parametrize(
    ("stderr", "message", "blame", "is_hardware"),
    [
        (ENDED + "CUDA error: uncorrectable ECC error encountered", "CUDA error: unc", "own", True),
        (ENDED + "CUDA error: an illegal memory access was encountered", "CUDA error: an", "own", False),
        (ENDED + TIMEOUT, "Watchdog caught", "timeout", False),
        (ENDED + "NCCL error: remote process exited\nncclRemoteError: A call", "NCCL error", "peer", False),
        (PREFIX + "ProcessGroupNCCL's watchdog got stuck for 480 seconds", "ProcessGroupNCCL", "timeout", False),
        ("[Rank 2] HCCL watchdog thread terminated with exception: HBM MULTI BIT ECC ERROR", "HBM", "own", True),
        (ENDED + "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error", "CUDA error: Inv", "own", False),
        ("[E101 00:00:00.0 x.cpp:1] Aborting process on rank 2 due to timeout - timeout watchdog detected operation timeout", "Aborting process", "timeout", False),
        ("[E101 00:00:00.0 x.cpp:1] Aborting process on rank 2 due to error - ncclRemoteError", "Aborting process", "peer", False),
    ],
)  # fmt: skip
def test_a_watchdogs_last_words(stderr, message, blame, is_hardware):
    abort = watchdog.read_abort(f"step 9\n{stderr}\nterminate called after throwing\n")
    assert abort.message.startswith(message) and (abort.blame, abort.is_hardware) == (
        blame,
        is_hardware,
    )
    assert watchdog.read_abort("free(): invalid pointer\n") is None


def test_npu_error_codes():
    assert not re.search(
        Npu.timeout_errors, "Tensors must be contiguous [ERROR] ERR02002 DIST invalid type"
    )
    assert re.search(Npu.timeout_errors, "[ERROR] ERR02011 DIST timeout error")


RANK = """
import ctypes, os, sys, time, torch, torch.distributed as dist
from recorders import Recorder
dist.init_process_group("gloo")
rank = dist.get_rank()
recorder = Recorder(rank, {"0": [0, 1, 2]}, sys.argv[1]).install()
for _ in range(50):
    recorder.complete(recorder.collective("0"))
dist.barrier()
"""


def run_recorded(launch, source, *words, library="nccl", **options):
    launch.write("t.py", RANK + source)
    words = "timeouts.hang=2", "timeouts.stall=null", *words, "--", "t.py", library
    return launch(*words, ranks=3, code=None, env=IMPORTS, **options)


def test_a_victim_that_holds_the_gil_is_not_blamed_and_a_first_recv_is_noticed(launch):
    run = run_recorded(
        launch,
        "if rank == 1: time.sleep(600)  # here\n"
        "recorder.direct('0', 'recv', 1) if rank == 0 else recorder.collective('0')\n"
        "(ctypes.PyDLL if rank == 2 else ctypes.CDLL)(None).sleep(600)\n",
    )
    assert run.blame == ("hang", [1]) and run.cause["location"]["line"] == line_of("t.py", "# here")
    assert (run.dir / "attempt_0/dumps/nccl_rank_0.json").exists()


def test_a_watchdogs_message_is_the_verdict_and_a_line_in_the_error_log(launch):
    run = run_recorded(
        launch,
        f"if rank == 2: print({ENDED!r} + 'CUDA error: uncorrectable ECC error', file=sys.stderr); os.abort()\n"
        "recorder.collective('0'); time.sleep(600)",
        "timeouts.hang=null",
    )
    assert run.blame == ("signal", [2]) and "uncorrectable ECC" in run.cause["summary"]
    line = json.loads(run.log(2, "c10d.jsonl"))
    assert (line["pg_name"], line["backend"], line["global_rank"]) == ("7", "nccl", 2)
    assert "ECC" in line["error"] and "fault of the device" in run.cause["advice"]


def test_a_rank_that_exits_with_10_after_hccls_timeout_is_a_victim(launch):
    source = """
        import os, sys, time
        if os.environ["RANK"] == "1": time.sleep(600)
        print("[ERROR] ERR02011 DIST timeout error", file=sys.stderr)
        sys.exit(10)
    """
    run = launch(
        "accelerator=npu",
        "--",
        launch.write("t.py", source),
        ranks=2,
        code=None,
        env=launch.fake_npus(),
    )
    assert run.blame == ("hang", [1])


def test_python_calls_give_hccl_its_names_and_the_line_of_a_call_long_past(launch):
    launch.write(
        "torch_npu.py",
        """
        import torch.distributed as dist
        def gather(tensor, gather_list=None, dst=0, group=None, async_op=False):
            dist.recorder.collective("0", numel=tensor.numel())
        def all_reduce(tensor, op=None, group=None, async_op=False):
            dist.recorder.collective("0", numel=tensor.numel())
        for module in (dist, dist.distributed_c10d):
            module.gather, module.all_reduce = gather, all_reduce
        """,
    )
    run = run_recorded(
        launch,
        "dist.recorder, fake = recorder, sys.modules.pop('torch_npu')\n"
        "import torch_npu; torch_npu._C = fake._C\n"
        "if rank == 1: dist.gather(torch.ones(4))  # here\n"
        "for _ in range(100): dist.all_reduce(torch.ones(4))\n"
        "time.sleep(600)",
        library="hccl",
    )
    assert run.blame == ("mismatch", [1]) and "rank 1 called gather #51" in run.cause["summary"]
    assert run.cause["location"]["line"] == line_of("t.py", "# here")


@pytest.mark.skipif("+cpu" not in metadata.version("torch"), reason="needs torch's CPU build")
@pytest.mark.slow
def test_cuda_graphs_are_progress_and_a_hang_in_one_is_found_by_the_stacks(launch):
    run = run_recorded(
        launch,
        "class Native(torch._C._CUDAGraph):  # in the place of the part that needs a GPU\n"
        "    def __new__(cls, *args): return object.__new__(cls)\n"
        "    __init__ = capture_begin = capture_end = replay = lambda *args, **kwargs: None\n"
        "class Graph(torch.cuda.CUDAGraph, Native): pass\n"
        "graph = Graph()\ngraph.capture_begin()\n"
        "dist.barrier(); recorder.direct('0', 'recv', (rank + 1) % 3)\ngraph.capture_end()\n"
        "for _ in range(30): graph.replay(); time.sleep(0.1)\nprint('replayed')\n"
        "if rank == 1: time.sleep(600)  # here\ntime.sleep(600)",
    )
    assert run.blame == ("hang", [1]) and run.cause["location"]["line"] == line_of("t.py", "# here")
    assert run.log(1) == "replayed\n" and "inside CUDA graphs are not recorded" in run.err
