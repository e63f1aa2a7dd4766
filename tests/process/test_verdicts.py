import importlib.util
import json
import os
import pty
import select
import signal
import socket
import sys
import threading
from pathlib import Path

import psutil
import pytest
from harness import SUPPORT, TORCH_RELEASE, line_of, wait_until

FAULTS = SUPPORT / "faults.py"
RECORDS_GLOO = TORCH_RELEASE >= (2, 8)
QUICK = ["timeouts.stall=1", "timeouts.hang=3"]
TORCH = "import os, sys, time, torch, torch.distributed as dist\ndist.init_process_group('gloo')\nrank = dist.get_rank()\n"

KINDS = {
    "raises": "exception", "all_raise": "exception", "cleans_up_slowly": "exception",
    "exits": "exit", "aborts": "signal", "ends_early": "early_exit", "spins": "hang",
    "holds_the_gil": "hang", "is_stopped": "hang", "never_joins": "hang",
    "never_sends": "hang", "blocks_a_chain": "hang", "torch_times_out": "hang",
    "calls_another": "mismatch", "another_shape": "mismatch", "waits_elsewhere": "mismatch",
    "skips_its_pair": "mismatch", "worker_raises": "exception",
    "barrier_in_finally": "exception", "barrier_in_finally_times_out": "exception",
}  # fmt: skip


def run_fault(launch, fault, *seed):
    run = launch(
        *QUICK * ("times_out" not in fault), "--", FAULTS, fault, *seed, ranks=4, code=None
    )
    assert run.code != 0 and run.cause["kind"] == KINDS[fault], run.out + run.err
    assert run.cause["ranks"] == [1] or fault == "all_raise", run.out + run.err
    if f"# {fault}" in FAULTS.read_text():
        assert run.cause["location"]["line"] == line_of(FAULTS, f"# {fault}"), run.out + run.err
    return run


@pytest.mark.parametrize("seed", range(int(os.environ.get("JITTER_ROUNDS", 1))))
@pytest.mark.parametrize("fault", KINDS if "JITTER_ROUNDS" in os.environ else ["another_shape"])
def test_jitter_does_not_change_the_verdict(launch, fault, seed):
    run_fault(launch, fault, seed)


@pytest.mark.parametrize("fault", KINDS)
@pytest.mark.quick_cases(
    "spins", "calls_another", "ends_early", "aborts", "holds_the_gil", "never_sends"
)
def test_the_culprit_is_named(launch, fault):
    if fault == "skips_its_pair" and not RECORDS_GLOO:
        pytest.skip("the order of a rank's earlier steps comes from the recorder")
    run, kind = run_fault(launch, fault), KINDS[fault]
    screen = run.err[run.err.index("launch: failed") :]
    assert len(screen.splitlines()) <= 24 and screen.endswith(
        launch.cli("report", run.dir.name).out
    )
    if fault == "all_raise":
        assert run.cause["ranks"] == [0, 1, 2, 3]
        assert [group["ranks"] for group in run.cause["stacks"]] == [[0, 1, 2, 3]]
    assert ("no flight recorder for gloo" in run.err) != RECORDS_GLOO or fault == "never_joins"
    if fault in ("spins", "torch_times_out", "calls_another") and RECORDS_GLOO:
        analysed = json.loads(launch.cli("analyze", run.dir, "--json").out)["cause"]
        assert (analysed["kind"], analysed["ranks"]) == (kind, [1])


@pytest.mark.skipif(not RECORDS_GLOO, reason="FSDP's collectives are seen through the recorder")
@pytest.mark.slow
def test_a_hang_in_fsdp_is_restarted(launch):
    launch.write(
        "t.py",
        "from torch.distributed.fsdp import fully_shard\n"
        + TORCH
        + "model = fully_shard(torch.nn.Linear(4, 4))\n"
        "time.sleep(600 * (rank == 1 and os.environ['LAUNCH_ATTEMPT'] == '0'))\nmodel(torch.ones(4)).sum().backward()\n"
        "doubled = torch.compile(lambda t: (dist.all_reduce(t), t * 2)[1], backend='eager', fullgraph=True)\n"
        "print(doubled(torch.ones(1)))\ndist.destroy_process_group()",
    )
    run = launch("timeouts.hang=5", "restart.max=1", "--", "t.py", ranks=2)
    first = run.events("attempt_ended")[0]["cause"]
    assert (first["kind"], first["ranks"], first["location"]["line"]) == ("hang", [1], 6)
    assert run.log(attempt=1) == "tensor([4.])\n"


@pytest.mark.thorough
def test_slow_quiet_busy_and_suspended_jobs_are_not_hung(launch):
    launch.write(
        "t.py",
        TORCH + "pair = dist.new_group([1, 2])\ntime.sleep(4)\n"  # all quiet
        "for _ in range(20 * (rank > 0)):\n    time.sleep(0.2); dist.barrier(pair)\n"  # rank 0 waits for busy ones
        "dist.barrier()\nprint('looping')\nstop = torch.zeros(1)\nwhile not stop:\n"
        "    time.sleep(0.1 * rank); stop += os.path.exists('go'); dist.all_reduce(stop)",
    )
    run = launch.start("timeouts.hang=3", "timeouts.heartbeat=2", "--", "t.py", ranks=3).until(
        "looping", 3
    )
    everything = launch.processes()
    for process in everything:
        process.suspend()
    assert not psutil.wait_procs(everything[1:], timeout=4)[0]
    for process in everything:
        process.resume()
    Path("go").touch()
    assert run.wait(0).cause is None


def test_a_stall_is_told_and_dumped_and_the_job_goes_on(launch):
    launch.write(
        "t.py",
        TORCH
        + "while rank and not os.path.exists('go'): time.sleep(0.01)\ndist.barrier()\nwhile not os.path.exists('end'): time.sleep(0.01)",
    )
    run = launch.start("timeouts.stall=1", "--", "t.py", ranks=2)
    run.until("rank 0 in barrier #1 of group 0 (ranks 0-1), for rank 1")
    assert "stalled for" in run.err and "rank 1 is stuck" in run.err
    assert "t.py:4" in launch.cli("dump", run.dir).out
    assert (run.dir / "attempt_0/dumps/rank_0.json").exists() == RECORDS_GLOO
    assert "stalled" in launch.cli("status", run.dir).out
    earlier = run.err.count("the stall is over")  # a rank that joins a second late makes one too
    Path("go").touch()
    run.until("the stall is over", earlier + 1)
    Path("end").touch()
    places = [stall["cause"].get("location") or {} for stall in run.wait(0).events("stall")]
    assert [place.get("line") for place in places].count(4) == 1


def test_silence_ends_a_frozen_job_with_its_stacks(launch):
    run = launch(
        "timeouts.silence=3",
        "--",
        launch.write("t.py", "import time\ntime.sleep(600)"),
        ranks=2,
        code=1,
    )
    assert run.blame == ("hang", [0, 1]) and "time.sleep(600)" in run.cause["stacks"][0]["text"]


def test_every_failed_call_is_logged_even_behind_a_shell_script(launch):
    launch.write(
        "t.py",
        TORCH + "group = dist.new_group([1, 2])\ndist.barrier()\n"
        "def attempt(call):\n    try: call()\n    except Exception: pass\n"
        "if rank == 1: os._exit(0)\nif rank == 2:\n"
        "    attempt(lambda: dist.broadcast(torch.ones(1), 0, group))\n"
        "    attempt(lambda: dist.all_reduce(torch.ones(1), group=group, async_op=True).wait())\n"
        "    attempt(lambda: dist.isend(torch.ones(1), 1).wait())\n"
        "    attempt(lambda: dist.new_group([7]))\n"
        "    attempt(lambda: dist.all_gather_object([0, 0], 0, group))",
    )
    launch.write("site/sitecustomize.py", "print('mine')")
    run = launch(
        "--",
        "sh",
        "-c",
        f"{sys.executable} -c pass; {sys.executable} t.py; true",
        ranks=3,
        env={"PYTHONPATH": "site"},
    )
    lines = [json.loads(line) for line in run.log(2, "c10d.jsonl").splitlines()]
    assert [line["func_name"] for line in lines] == [
        "broadcast",
        "all_reduce",
        "isend",
        "new_group",
        "all_gather_object",
    ]
    assert [line["call_site"]["line"] for line in lines] == [11, 12, 13, 14, 15]
    expected = {
        "pg_name": "1",
        "backend": "gloo",
        "world_size": 3,
        "group_size": 2,
        "global_rank": 2,
        "local_rank": 2,
    }
    assert expected.items() <= lines[1].items() and "peer" in lines[1]["error"] and lines[1]["host"]
    assert run.log(0) == "mine\nmine\n" and run.log(0, "c10d.jsonl") == ""


@pytest.mark.parametrize(
    ("command", "source", "kind", "line"),
    [
        ([], "import sys\ntry: 1 / 0\nexcept Exception: sys.exit(1)", "exception", 2),
        ([], "import sys\nsys.excepthook = print\n1 / 0", "exception", 3),
        ([], "import sys\ntry: sys.exit(1)\nexcept SystemExit: pass\nsys.exit(5)", "exit", 4),
        ([], "import json\njson.loads('{')", "exception", 2),
        (
            [],
            "import threading\nthreading.Thread(target=threading.Event().wait).start()\n1 / 0",
            "exception",
            3,
        ),
        (["-I"], "pass\n1 / 0", "exception", 2),
    ],
)
def test_the_line_is_found_however_python_ends(launch, command, source, kind, line):
    run = launch(
        "timeouts.shutdown=2",
        "--",
        sys.executable,
        *command,
        launch.write("t.py", source),
        code=None,
    )
    assert (run.cause["kind"], run.cause["location"]["line"]) == (kind, line)


@pytest.mark.parametrize(
    ("handler", "then"), [("1 / 0", "raise"), ("1 / 0", "sys.exit(1)"), ("sys.exit(1)", "raise")]
)
def test_an_error_is_reported_though_a_signal_handler_raises_meanwhile(launch, handler, then):
    source = f"""
        import signal, sys
        signal.signal(signal.SIGALRM, lambda *_: {handler})
        signals = [signal.SIGALRM]
        class Lost(Exception):
            @property
            def __cause__(self):
                if signals: signal.raise_signal(signals.pop())
        try: raise Lost("the link")
        except Lost: {then}
        """
    run = launch("--", launch.write("t.py", source), code=1)
    assert (run.cause["error"], run.cause["location"]["line"]) == ("Lost: the link", 8)


def test_errors_that_are_got_over_end_nothing(launch):
    launch.write(
        "t.py",
        "import subprocess, sys, time\nsys.excepthook(ValueError, ValueError('only printed'), None)\nsubprocess.run([sys.executable, '-c', '1 / 0'])\ntime.sleep(1)",
    )
    assert launch("--", "t.py").cause is None
    assert launch("--", "sh", "-c", f"{sys.executable} -c 1/0; sleep 1").cause is None


def test_out_of_memory_is_called_that_only_on_evidence(launch, memory_limit):
    assert launch("--", "sh", "-c", "kill -9 $$", code=137).cause["kind"] == "signal"
    run = launch("--", launch.write("t.py", "x = b'x' * 2**30"), before=memory_limit, code=137)
    assert run.blame == ("out_of_memory", [0])


@pytest.mark.parametrize(
    ("stop", "reply"), [("if rank == 1: breakpoint()", "c"), ("dist.breakpoint(1)", "q")]
)
def test_the_debugger_gets_the_terminal_and_pauses_the_clocks(launch, stop, reply):
    launch.write("t.py", TORCH + f"{stop}\ndist.barrier()\nprint('resumed')")
    ours, theirs = pty.openpty()
    words = ["timeouts.hang=1.5", "restart.max=3", "logs.console=0:all", "--", "t.py"]
    run = launch.start(
        *words, ranks=2, before=["setsid", "--ctty"], stdin=theirs, stdout=theirs, stderr=theirs
    )
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return text in screen

    wait_until(lambda: shows(b"(Pdb) "))
    os.write(ours, b"!import time, os; time.sleep(3); print('rank is', os.environ['RANK'])\n")
    wait_until(lambda: shows(b"rank is 1\r\n(Pdb) "))
    os.write(ours, f"{reply}\n".encode())
    wait_until(lambda: shows(b"launch: succeeded" if reply == "c" else b"launch: cancelled"))
    assert run.wait().report["attempts"] == 1 and (b"[rank 0] resumed" in screen) == (reply == "c")


needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
JAX = """
import os, sys, time, jax, numpy
from jax.experimental import multihost_utils
jax.distributed.initialize()
for step in range(4):
    if step == 2 and jax.process_index() == 1:
        exec(sys.argv[1])
    multihost_utils.process_allgather(step)
"""


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("1 / 0", "exception"),
        ("sys.exit(3)", "exit"),
        ("sys.exit(0)", "early_exit"),
        ("os._exit(0)", "early_exit"),
        ("os.kill(os.getpid(), 9)", "signal"),
    ],
)
@needs_jax
def test_jax_names_the_process_and_not_its_peers(launch, fault, kind):
    run = launch("--", launch.write("t.py", JAX), fault, ranks=3, code=None)
    assert run.blame == (kind, [1]) and run.events("ranks_started")[0]["warm"]


@needs_jax
def test_a_jax_process_that_leaves_still_finishes_its_collectives(launch):
    launch.write(
        "t.py",
        """
        import time, jax, numpy
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        jax.distributed.initialize()
        rows = NamedSharding(Mesh(numpy.array(jax.devices()), "d"), PartitionSpec("d"))
        x = jax.make_array_from_process_local_data(rows, numpy.ones((256, 256), "float32"))
        total = jax.jit(lambda x: (x.T @ x).sum())
        total(x).block_until_ready()
        if jax.process_index() == 0:
            time.sleep(2)
            print(int(total(x)))
        else:
            total(x)
        """,
    )
    run = launch(
        "accelerator=cpu",
        "framework.xla_dump=true",
        "job.env.XLA_FLAGS=--xla_dump_hlo_as_proto",
        "--",
        "t.py",
        ranks=2,
    )
    assert run.log().endswith(f"{512 * 256 * 256}\n") and list(run.dir.glob("attempt_0/1/xla/*.pb"))


@needs_jax
def test_jax_does_not_swallow_sigterm(launch):
    run = launch.start(
        "timeouts.shutdown=1h",
        "--",
        launch.write("t.py", JAX),
        "print('in'); time.sleep(600)",
        ranks=2,
    )
    run.until("] in").send(signal.SIGTERM)
    assert run.wait(143).report["ranks"][1]["exit_code"] in (-signal.SIGTERM, -signal.SIGABRT)


@needs_jax
def test_a_port_server_is_asked(launch):

    with socket.socket(socket.AF_UNIX) as server, socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
        server.bind(f"\0{launch.mark}")
        server.listen()

        def serve():
            with server.accept()[0] as client:
                client.recv(64)
                client.sendall(b"%d\n" % port)

        threading.Thread(target=serve, daemon=True).start()
        run = launch(
            "framework=jax",
            "--",
            "printenv",
            "JAX_COORDINATOR_ADDRESS",
            env={"PORTSERVER_ADDRESS": f"@{launch.mark}"},
        )
    assert run.log() == f"127.0.0.1:{port}\n"
