"""Faults and stragglers under a backend whose calls return at once, with torch's real recorder.

See queued.py. test_devices.py has models of what older NCCL and HCCL record.
"""

import json
import signal
from pathlib import Path

import pytest
from harness import ROOT, SUPPORT, TORCH_RELEASE, line_of, wait_until
from test_programs import PROGRAMS, VERDICTS, check_verdict
from test_verdicts import FAULTS, KINDS

pytestmark = pytest.mark.skipif(TORCH_RELEASE < (2, 16), reason="needs a backend written in Python")

QUEUED = {"TEST_BACKEND": "queued", "PYTHONPATH": str(SUPPORT)}
QUICK = "timeouts.stall=null", "timeouts.hang=4", "timeouts.shutdown=3", "timeouts.job=150"
HEAD = """\
import os, sys, time, torch, torch.distributed as dist
import queued
queued.install()
dist.init_process_group("nccl")
rank, x = dist.get_rank(), torch.ones(4)
"""


@pytest.fixture
def job(launch):
    def run(source, *words, env=None, ranks=3, code=1):
        launch.write("t.py", HEAD + source)
        return launch(
            *QUICK, *words, "--", "t.py", ranks=ranks, code=code, env=QUEUED | (env or {})
        )

    return run


def check_hang(run):
    assert run.blame == ("hang", [1]), run.err
    assert run.cause["location"]["line"] == line_of("t.py", "# here"), run.err


@pytest.mark.parametrize("fault", KINDS)
@pytest.mark.quick_cases("spins", "holds_the_gil", "calls_another", "ends_early", "torch_times_out")
def test_a_planted_fault_is_named(launch, fault):
    limits = ("timeouts.stall=2", *QUICK[2:]) if "times_out" in fault else QUICK
    run = launch(*limits, "--", FAULTS, fault, ranks=4, code=None, env=QUEUED)
    assert run.cause["kind"] == KINDS[fault], run.err
    assert run.cause["ranks"] == [1] or fault == "all_raise", run.err
    if f"# {fault}" in FAULTS.read_text():
        assert run.cause["location"]["line"] == line_of(FAULTS, f"# {fault}"), run.err
    assert "judged by" not in run.err
    if fault in ("spins", "torch_times_out", "calls_another"):
        analysed = json.loads(launch.cli("analyze", run.dir, "--json").out)["cause"]
        assert (analysed["kind"], analysed["ranks"]) == (KINDS[fault], [1])
    if fault == "torch_times_out":
        assert "due to timeout" in "".join(run.log(rank, "c10d.jsonl") for rank in (0, 2, 3))


@pytest.mark.parametrize("name", VERDICTS)
@pytest.mark.quick_cases("unused_parameters", "stuck_stage")
def test_a_classic_fault_is_recognised(launch, name):
    hang = ["timeouts.hang=10"] if name in ("checkpoint_fails", "stuck_stage") else [QUICK[1]]
    words = QUICK[0], *hang, *QUICK[2:], "--", PROGRAMS, name
    check_verdict(launch(*words, ranks=VERDICTS[name][0], code=None, env=QUEUED), name)


@pytest.mark.slow
def test_healthy_parallel_programs_raise_no_alarm(launch):
    run = launch("timeouts.stall=4", "--", PROGRAMS, "healthy", ranks=2, env=QUEUED)
    assert run.log() == "trained 2.0\n" and not run.events("stall"), run.err
    assert "judged by" not in run.err


def test_a_rank_that_is_stuck_between_steps_of_fsdp(job):
    run = job(
        "from torch.distributed.device_mesh import init_device_mesh\n"
        "from torch.distributed.fsdp import fully_shard\n"
        "model = fully_shard(torch.nn.Linear(6, 6), mesh=init_device_mesh('cpu', (3,)))\n"
        "dist.barrier()\nfor step in range(9):\n"
        "    time.sleep(600 * ((rank, step) == (1, 3)))  # here\n"
        "    model(torch.ones(6)).sum().backward()\nx[0].item()",
        "timeouts.hang=8",
    )
    check_hang(run)


def test_a_device_that_is_stuck_while_its_host_waits_for_it(job):
    run = job(
        "for step in range(6):\n"
        "    if (rank, step) == (1, 3): queued.on_device(lambda: time.sleep(600)); x[0].item()  # here\n"
        "    dist.all_reduce(x)\nx[0].item()"
    )
    check_hang(run)


def test_what_looks_unfinished_in_a_quiet_healthy_job_is_no_hang(job):
    """A batch is never marked complete, nor is a call that was refused. And the parts of an
    all_gather may differ."""
    run = job(
        "dist.barrier()\n"
        "try: rank == 1 and dist.all_reduce(torch.ones(4, 4).t()[:2])\n"
        "except ValueError: print('refused')\n"
        "dist.broadcast(x, 0); dist.all_reduce(x)\n"
        "queued.Backend.allgather = lambda self, *arguments: self.issue('barrier', ())\n"
        "dist.all_gather([torch.ones(n + 1) for n in range(3)], torch.ones(rank + 1))\n"
        "ring = [dist.P2POp(dist.isend, x, (rank + 1) % 3), dist.P2POp(dist.irecv, x + 1, (rank - 1) % 3)]\n"
        "dist.batch_isend_irecv(ring); x[0].item()\n"
        "try: rank == 2 and dist.all_reduce(torch.ones(4, 4).t()[:2])\n"
        "except ValueError: print('refused')\n"
        "try: dist.all_to_all([x + 1] * 3, [x] * 3)\n"
        "except RuntimeError: pass  # the backend has no such call\n"
        "time.sleep(6)\ndist.destroy_process_group()",
        "timeouts.hang=3",
        code=0,
    )
    assert run.log(1) == run.log(2) == "refused\n" and "judged by" not in run.err


@pytest.mark.slow
def test_a_group_whose_calls_have_left_the_ring_is_no_hang(job):
    job(
        "others = dist.new_group(); dist.barrier()\n"
        "if rank == 0: dist.send(x, 1)\nif rank == 1: dist.recv(x, 0)\n"
        "for _ in range(30): dist.all_reduce(x, group=others)\n"
        "x[0].item(); time.sleep(8); dist.destroy_process_group()",
        "flight_recorder.size=20",
        code=0,
    )


@pytest.mark.slow
def test_a_device_that_is_stuck_in_coalesced_collectives_is_noticed(job):
    run = job(
        "dist.all_reduce(x)\nif rank == 1: queued.on_device(lambda: time.sleep(600))\n"
        "with dist._coalescing_manager(dist.group.WORLD, x.device, async_ops=True):\n"
        "    dist.broadcast(x, 0, async_op=True)\n"
        "x[0].item()",
        "timeouts.stall=3",
        "timeouts.job=40",
        code=None,
    )
    assert "some collectives are not recorded" in run.err and run.events("stall"), run.err


def test_a_call_that_is_started_early_is_no_hang_while_the_program_works(job):
    job(
        "dist.barrier()\nif rank == 0: early = dist.irecv(x, 1)\n"
        "for _ in range(16): time.sleep(0.5)\n"
        "if rank == 0: early.wait()\nif rank == 1: dist.send(x, 0)\n"
        "dist.barrier(); dist.destroy_process_group()",
        code=0,
    )


@pytest.mark.slow
def test_a_host_that_waits_for_its_device_waits_for_a_work_that_it_has_kept(job):
    check_hang(
        job(
            "dist.barrier()\ntime.sleep(600 * (rank == 1))  # here\n"
            "kept = dist.all_reduce(x, async_op=True); x[0].item()"
        )
    )


@pytest.mark.slow
def test_two_ranks_that_both_receive_first_wait_for_each_other(job):
    run = job(
        "dist.barrier()\ndist.recv(x, 1 - rank)  # here\ndist.send(x, 1 - rank)\nx[0].item()",
        ranks=2,
    )
    assert run.cause["kind"] == "mismatch" and "wait for each other" in run.cause["summary"]
    assert run.cause["location"]["line"] == line_of("t.py", "# here"), run.err


@pytest.mark.slow
def test_a_send_to_the_wrong_peer_is_not_blamed_on_a_device(job):
    run = job(
        "for step in range(5):\n"
        "    to = 0 if (rank, step) == (1, 3) else (rank + 1) % 3\n"
        "    ring = [dist.P2POp(dist.isend, x, to), dist.P2POp(dist.irecv, x + 1, (rank - 1) % 3)]\n"
        "    dist.batch_isend_irecv(ring); x[0].item()"
    )
    assert run.cause["kind"] == "mismatch" and 1 in run.cause["ranks"], run.err


@pytest.mark.slow
def test_top_shows_ranks_that_their_devices_hold_as_waiting(launch):
    launch.write(
        "t.py", HEAD + "dist.barrier(); print('in')\ntime.sleep(600 * rank); dist.barrier()"
    )
    run = launch.start("--", "t.py", ranks=2, env=QUEUED).until("] in", 2)

    def states():
        return [
            each["state"] for each in json.loads(launch.cli("top", run.dir, "--json").out)["ranks"]
        ]

    wait_until(lambda: states() == ["waiting", "running"], "rank 0 to be shown as waiting")
    run.send(signal.SIGTERM)
    run.wait(143)


LOOP = (
    "for step in range(6):\n"
    "    time.sleep(600 * ((rank, step) == (1, 3)))  # here\n"
    "    dist.all_reduce(x); dist.all_reduce(x)\n"
    "    if rank: x[0].item()\n"
    "x[0].item()"
)


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"TORCH_NCCL_BLOCKING_WAIT": "1"}, "with TORCH_NCCL_BLOCKING_WAIT, the flight recorder"),
        ({"TORCH_FR_BUFFER_SIZE": "0"}, "the flight recorder is off"),
        ({"QUEUED_LIKE": "ucc"}, "some collectives are not recorded"),
    ],
    ids=["blocking wait", "no recorder", "no completions"],
)
def test_counts_name_the_rank_where_the_recorder_cannot(job, env, said):
    run = job(LOOP, env=env)
    check_hang(run)
    assert "going by the stacks" not in run.cause["summary"]
    assert run.err.count(said) == 1


def test_a_backend_with_neither_a_recorder_nor_a_counter(launch):
    source = HEAD.replace("queued.install", "del queued.Backend._get_sequence_number_for_group; queued.install")  # fmt: skip
    launch.write("t.py", source + LOOP)
    words = "flight_recorder.enabled=false", "--", "t.py"
    check_hang(launch(*QUICK, *words, ranks=2, code=1, env=QUEUED))


def start_paced(launch, *words, settings=()):
    program = ROOT / "benchmarks/programs/paced_torch.py"
    launch.write(
        "t.py",
        f"import runpy, sys, torch, queued\nqueued.install()\nsys.path.append({str(program.parent)!r})\n"
        f"runpy.run_path({str(program)!r})",
    )
    env = QUEUED | {"PACED_BACKEND": "nccl", "STEPS": "10000"}
    return launch.start(*settings, "--", "t.py", *words, ranks=3, env=env)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.quick_cases("ddp")
def test_a_straggler_is_named_with_its_line(launch, kind):
    run = start_paced(launch, kind, 1, 2, 0.5).until("straggler:")
    run.send(signal.SIGTERM)
    (slow,) = run.wait(143).report["stragglers"]
    line = line_of(ROOT / "benchmarks/programs/paced.py", "# the slow line")
    assert slow["ranks"] == [2] and slow["location"]["line"] == line


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_balanced_ranks_are_not_accused(launch, kind):
    run = start_paced(launch, kind, 3).until("step 100 ")
    run.send(signal.SIGTERM)
    assert not run.wait(143).report["stragglers"] and "cannot be found" not in run.err


@pytest.mark.parametrize(
    ("kind", "settings", "why"),
    [
        ("fsdp", ["flight_recorder.size=3"], "a step makes more collectives than the 3"),
        ("pipeline", [], "the ranks only send and receive"),
    ],
    ids=["a small ring", "a pipeline"],
)
@pytest.mark.slow
def test_it_is_said_when_stragglers_cannot_be_found(launch, kind, settings, why):
    run = start_paced(launch, kind, 1, settings=settings)
    run.until(f"stragglers cannot be found, because {why}").send(signal.SIGTERM)
    run.wait(143)


def test_a_dump_on_request_has_the_devices_entries(launch):
    launch.write(
        "t.py",
        HEAD + "dist.all_reduce(x); x[0].item(); print('in')\n"
        "while not os.path.exists('go'): time.sleep(0.01)\ndist.destroy_process_group()",
    )
    run = launch.start("--", "t.py", ranks=2, env=QUEUED).until("] in", 2)
    launch.cli("dump", run.dir)
    Path("go").touch()
    trace = json.loads((run.wait(0).dir / "attempt_0/dumps/nccl2_rank_1.json").read_text())
    assert [entry["profiling_name"] for entry in trace["entries"]] == ["nccl2:all_reduce"]
