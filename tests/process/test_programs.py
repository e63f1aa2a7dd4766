"""Verdicts about real training programs: their threads, their children and their classic faults."""

import importlib.util
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from harness import SUPPORT, TORCH_RELEASE, line_of, wait_until

PROGRAMS = SUPPORT / "programs.py"
TORCH = "import os, sys, time, torch, torch.distributed as dist\n"
QUICK = "timeouts.stall=null", "timeouts.hang=3"

# By program: its ranks, and the verdict's kind, culprits and words.
VERDICTS = {
    "unused_parameters": (3, "mismatch", [1], "unused parameters"),
    "skipped_backward": (2, "mismatch", [1], "skipped backward()"),
    "uneven_data": (3, "mismatch", [1], "uneven data"),
    "stuck_before_ddp": (2, "hang", [1], "for rank 1"),
    "extra_gather": (3, "mismatch", [1], "all_gather_object"),
    "rank_0_alone": (3, "mismatch", [0], "Rank 0 alone"),
    "own_group_only": (4, "mismatch", [0, 1, 2, 3], "new_group(ranks 0, 3)"),
    "stuck_worker": (2, "hang", [1], "stuck in a child process"),
    "stuck_writer": (2, "hang", [1], "stuck in thread ThreadPoolExecutor"),
    "dead_prefetcher": (2, "hang", [1], "died of ZeroDivisionError"),
    "checkpoint_fails": (3, "exception", [1], "OSError: the disk is full"),
    "stuck_stage": (3, "hang", [1], "with rank 1"),
}


def check_verdict(run, name):
    _, kind, culprits, words = VERDICTS[name]
    assert run.blame == (kind, culprits), run.err
    assert run.cause["location"]["line"] == line_of(PROGRAMS, f"# {name}"), run.err
    assert words in " ".join(run.err.split()) and "network" not in run.cause["advice"], run.err


@pytest.mark.parametrize("name", VERDICTS)
@pytest.mark.quick_cases("unused_parameters", "stuck_worker", "checkpoint_fails")
def test_the_classic_is_recognised(launch, name):
    if TORCH_RELEASE < (2, 8) and name in (
        "unused_parameters",
        "skipped_backward",
        "uneven_data",
        "extra_gather",
    ):
        pytest.skip("which call DDP makes comes from the recorder")
    hang = "timeouts.hang=10" if name in ("checkpoint_fails", "stuck_stage") else QUICK[1]
    check_verdict(
        launch(QUICK[0], hang, "--", PROGRAMS, name, ranks=VERDICTS[name][0], code=None), name
    )


def test_torchs_own_debug_check_is_a_symptom(launch):
    env = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
    launch.write(
        "t.py",
        TORCH
        + "dist.init_process_group('gloo')\ndist.barrier()\ndist.all_reduce(torch.ones(1 + dist.get_rank() // 2))",
    )
    run = launch("--", "t.py", ranks=3, code=1, env=env)
    assert run.blame == ("mismatch", [2]) and "all_reduce(2 x float32)" in run.cause["summary"]


@pytest.mark.thorough
def test_without_a_recorder_the_counts_of_collectives_name_the_rank(launch):
    run = launch(
        *QUICK, "flight_recorder.enabled=false", "--", PROGRAMS, "stuck_in_ddp", ranks=2, code=1
    )
    assert run.blame == ("hang", [1]) and "judged by how many collectives" in run.err
    assert run.cause["location"]["line"] == line_of(PROGRAMS, "# stuck_in_ddp")


@pytest.mark.skipif(TORCH_RELEASE < (2, 6), reason="needs fully_shard")
@pytest.mark.slow
def test_healthy_parallel_programs_raise_no_alarm(launch):
    run = launch("timeouts.stall=4", "--", PROGRAMS, "healthy", ranks=2)
    assert run.log() == "trained 2.0\n" and not run.events("stall"), run.err


SPAWN = TORCH + """
def work(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    if rank == 1:
        exec(sys.argv[1])  # here
    dist.barrier()
if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""  # fmt: skip


@pytest.mark.parametrize(("fault", "kind"), [("1 / 0", "exception"), ("time.sleep(600)", "hang")])
def test_processes_that_a_rank_spawns(launch, fault, kind):
    run = launch(*QUICK, "--", launch.write("t.py", SPAWN), fault, code=1)
    assert run.blame == (kind, [0]) and "that rank 0 spawned, rank 1" in run.cause["summary"]
    assert run.cause["location"]["line"] == line_of("t.py", "# here")


@pytest.mark.slow
def test_a_spawned_worker_that_joins_the_group_again(launch):
    launch.write(
        "t.py",
        TORCH + "dist.init_process_group('gloo')\nif __name__ == '__main__':\n"
        "    options = {'num_workers': 1, 'multiprocessing_context': 'spawn'} if dist.get_rank() else {}\n"
        "    list(torch.utils.data.DataLoader([1], **options))\n    dist.barrier()",
    )
    run = launch(QUICK[0], "timeouts.hang=12", "--", "t.py", ranks=2, code=1)
    assert run.blame == ("mismatch", [1]) and run.cause["location"]["line"] == 2
    assert "joined the group again" in run.cause["advice"]


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("try: load()\nexcept KeyError as error: raise OSError('outer') from error", True),
        ("try: load()\nexcept KeyError: raise OSError('outer')", True),
        ("try: load()\nexcept KeyError: raise OSError('outer') from None", False),
        ("try: load()\nexcept KeyError: open('/no/such/fallback')", False),
        ("import multiprocessing\nmultiprocessing.get_context('fork').Pool(1).apply(load)", True),
    ],
)
def test_the_innermost_cause_gives_the_line(launch, source, shown):
    run = launch("--", launch.write("t.py", "def load(): {}['inner']\n" + source), code=1)
    assert (run.cause["location"]["line"] == 1) == shown == ("inner" in run.cause["summary"])


LINGERS = """
import ctypes, os, time; pipe, byte, read = os.open("go", os.O_RDWR), ctypes.create_string_buffer(1), ctypes.PyDLL(None).read
if os.environ["RANK"] == "1":
    os.mkdir("lingers")
    while read(pipe, byte, 1) != 1: pass
while not os.path.exists("lingers"): time.sleep(0.01)
"""


def test_a_rank_that_lingers_is_shown_with_its_native_frames_and_is_not_ended(launch):
    words = "timeouts.stall=1", "timeouts.hang=1", "--", launch.write("t.py", LINGERS)
    os.mkfifo("go")
    run = launch.start(*words, ranks=2).until("stalled for")
    Path("go").write_text(".")
    (stall,) = run.wait(0).events("stall")
    assert stall["cause"]["ranks"] == [1] and "t.py:4" in run.err and "Native libc.so" in run.err


@pytest.mark.skipif(not shutil.which("setpriv"), reason="needs setpriv")
def test_where_ptrace_is_refused_the_rank_itself_tells_and_a_note_says_so(launch):
    launch.write(
        "t.py",
        "import ctypes, time\nctypes.CDLL(None).prctl(4, 0)  # not dumpable\ntime.sleep(600)",
    )
    without = ["setpriv", "--bounding-set=-sys_ptrace"] if os.geteuid() == 0 else []
    run = launch("timeouts.silence=2", "--", "t.py", before=without, code=1)
    assert run.cause["location"]["line"] == 3 and "ptrace is refused" in run.cause["notes"][0]


@pytest.mark.parametrize("ending", ["cancelled", "timeout"])
def test_a_job_that_is_stopped_shows_where_its_ranks_were(launch, ending):
    launch.write(
        "t.py",
        "import os, time\nif os.environ['RANK'] == '1': print('in'); time.sleep(600)\nprint('in'); time.sleep(600)",
    )
    run = launch.start(*["timeouts.job=3"] * (ending == "timeout"), "--", "t.py", ranks=3).until(
        "] in", 3
    )
    if ending == "cancelled":
        run.send(signal.SIGINT)
    assert run.wait().blame == (ending, [])
    assert "rank 1: t.py:2" in run.err and "ranks 0, 2: t.py:3" in run.err


@pytest.mark.skipif(TORCH_RELEASE < (2, 8), reason="needs gloo's recorder")
def test_a_job_that_is_only_slow_is_not_called_stuck(launch):
    launch.write(
        "t.py",
        TORCH + "dist.init_process_group('gloo')\ndist.barrier()\nprint('in')\n"
        "while dist.get_rank() and not os.path.exists('go'): time.sleep(0.01)\ndist.barrier()",
    )
    run = launch.start("--", "t.py", ranks=2).until("] in", 2)
    shown = wait_until(
        lambda: "rank 1 is behind" in (out := launch.cli("dump", run.dir).out) and out
    )
    analysed = launch.cli("analyze", run.dir).out
    assert (
        "stuck" not in shown + analysed and "rank 1 is behind" in analysed and " s ago" in analysed
    )
    Path("go").touch()
    run.wait(0)
    found = json.loads(launch.cli("analyze", run.dir, "--json").out)
    assert found["cause"]["kind"] == "slow" and "went on" in found["notes"][0]


needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
JAX = """
import sys, time, jax, numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec
jax.distributed.initialize()
me, size = jax.process_index(), int(sys.argv[1])
rows = NamedSharding(Mesh(numpy.array(jax.devices()), "d"), PartitionSpec("d"))
x = jax.make_array_from_process_local_data(rows, numpy.ones((size, size), "float32"))
step = jax.jit(lambda x: {"x": x, "loss": (x.T @ x).sum()})
for number in range(5):
    loss = step(x)["loss"]
    print(float(loss * 2) if me == 0 else float(loss))  # one process alone runs a program here
"""


@needs_jax
@pytest.mark.parametrize("size", [2, 256], ids=["run at once", "queued"])
def test_a_jax_hang_is_named(launch, size):
    launch.write("t.py", JAX + "    time.sleep(600 * (me == 1 and number == 2))  # here")
    run = launch(*QUICK, "--", "t.py", size, ranks=2, code=1)
    assert run.blame == ("hang", [1]) and run.cause["location"]["line"] == line_of("t.py", "# here")
    assert "#4 (ranks 0-1), for rank 1" in run.cause["waiting"][0]["text"]
    assert run.log(1).split()[-1] == str(2.0 * size**3)


@needs_jax
@pytest.mark.slow
def test_a_long_jax_compilation_and_a_long_program_are_no_hang(launch):
    launch.write(
        "t.py",
        JAX + "print(float(jax.jit(lambda x: time.sleep(5 * me) or x.sum())(x)))\n"
        "def slowly(x):\n"
        "    def wait(part): time.sleep(5); return part\n"
        "    each = lambda part: jax.pure_callback(wait, part, part)\n"
        "    return jax.shard_map(each, mesh=rows.mesh, in_specs=rows.spec, out_specs=rows.spec, check_vma=False)(x).sum()\n"
        "print(float(jax.jit(slowly)(x)))",
    )
    run = launch("timeouts.stall=3", "timeouts.hang=3", "--", "t.py", 64, ranks=2)
    assert run.log(1).split()[-2:] == ["8192.0"] * 2 and not run.events("stall")
