"""Each point of warm start, by comparing a warm run with a cold one."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

LIBRARY = "lib/site-packages"


@pytest.fixture
def both(launch):
    def run(*words, code=0, ranks=2, env=None, same=True):
        env = {"PYTHONPATH": str(launch.folder / LIBRARY)} | (env or {})
        warm, cold = (
            launch(f"job.warm_start={how}", "run.id=same", *words, ranks=ranks, env=env, code=code)
            for how in ("true", "false")
        )
        (warm.started,) = warm.events("ranks_started")
        assert warm.started["warm"] and not cold.events("ranks_started")[0]["warm"]
        for rank in range(ranks if same else 0):
            for name in ("stdout.log", "stderr.log"):
                assert warm.log(rank, name) == cold.log(rank, name)
        return warm, cold

    return run


SELF_PORTRAIT = """
import atexit, gc, inspect, os, signal, sys, threading, time, resource
import heavy
print(__name__, __file__, __package__, sys.argv, sys.path, sorted(globals()), sys.flags)
print(len(inspect.stack()), gc.isenabled(), threading.active_count(), hash("a"), os.getcwd())
print([signal.getsignal(n) for n in (1, 2, 10, 13, 15, 17)], signal.pthread_sigmask(0, []))
print(sorted(re.sub(r"[0-9]+", "", os.path.realpath(f"/proc/self/fd/{fd}")) for fd in os.listdir("/proc/self/fd") for re in [__import__("re")]))
print(sorted(os.environ), os.getsid(0) == os.getpid(), resource.getrlimit(resource.RLIMIT_NOFILE))
print(sys.stdout.seekable(), sys.stdout.write_through, os.getenv("RANK"), os.umask(0))
atexit.register(print, "exit handler")
main = threading.main_thread()
threading.Thread(target=lambda: (main.join(), print("late thread"))).start()
unclosed = open(os.environ["LAUNCH_RANK_DIR"] + "/unclosed", "w")
unclosed.write("kept")
"""


@pytest.mark.parametrize(
    "command",
    [["app/main.py"], ["-m", "app.main"], ["-m", "app"], [sys.executable, "-O", "app/main.py"]],
)
def test_a_rank_cannot_tell(launch, both, command):
    launch.write(
        f"{LIBRARY}/heavy.py",
        "import atexit, sys; print('loading'); print('warning', file=sys.stderr); atexit.register(print, 'bye')",
    )
    for name in ("main", "__main__"):
        launch.write(f"app/{name}.py", SELF_PORTRAIT)
    warm, _ = both("job.args.n=${rank}", "--", *command, "a b")
    assert "import heavy" in warm.started["preloaded"]
    assert (
        warm.log(1).endswith("late thread\nexit handler\nbye\n")
        and warm.log(1, "unclosed") == "kept"
    )


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("def f(): 1 / 0\nf()", 1),
        ("import broken", 1),
        ("import absent", 1),
        ("def (", 1),
        ("raise SystemExit('why')", 1),
        ("raise KeyboardInterrupt", 130),
        ("import sys; sys.exit(7)", 7),
    ],
)
def test_failures_look_the_same(launch, both, source, code):
    launch.write(f"{LIBRARY}/broken.py", "print('once')\nraise ImportError('no')")
    launch.write("t.py", f"import json\n{source}\n")
    warm, cold = both("--", "t.py", ranks=1, code=code)
    assert warm.cause == cold.cause


@pytest.mark.parametrize(
    "ending",
    [
        "out = open(path, 'w'); out.write('kept')",
        "import gzip; out = gzip.open(path, 'wt'); out.write('kept'); lib.keep.append(out)",
        "lib.Cycle.keep.append(open(path, 'w')); lib.Cycle.keep[0].write('kept')",
        "class Loud:\n def __del__(self): print('finalised', path[-3:])\nloud = Loud()",
        "def steps():\n try: yield\n finally: print('closed')\nnext(running := steps())",
        "import late; late.saver.unsaved = 'a library saves on its way out'",
        "import ctypes; ctypes.CDLL(None).puts(b'from C')",
        "import sqlite3; db = sqlite3.connect(path); db.execute('pragma journal_mode=wal'); db.execute('create table t(x)')",
        "import threading, time; threading.Thread(target=time.sleep, args=[999], daemon=True).start()",
    ],
    ids=lambda ending: ending[:24],
)
def test_what_is_left_at_exit_is_finalised_though_a_library_refers_to_it(launch, both, ending):
    launch.write(f"{LIBRARY}/lib.py", "keep = []\nclass Cycle: keep = []")
    launch.write(
        f"{LIBRARY}/late.py",
        "class Saver:\n def __del__(self): print(self.unsaved)\nsaver = Saver()",
    )
    head = "import late\n" * ("late" in ending) + "import os, lib\nlib.Cycle.callback = lambda: 0\n"
    launch.write("t.py", f"{head}path = os.environ['LAUNCH_RANK_DIR'] + '/out'\n{ending}")
    warm, cold = (
        {path.name: path.stat().st_size for path in (run.dir / "attempt_0/0").iterdir()}
        for run in both("--", "t.py", ranks=1)
    )
    assert warm == cold and (any(warm.values()) or "daemon" in ending)


def test_a_collective_that_nobody_awaited_is_finished_at_exit(launch):
    launch.write(
        "t.py",
        """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.ones(1_000_000)
        work = dist.all_reduce(total, async_op=True)
        if dist.get_rank() == 1:
            work.wait()
            print(total[0].item())
        """,
    )
    assert launch("--", "t.py", ranks=2).log(1) == "2.0\n"


def test_libraries_load_once_and_the_users_modules_in_every_rank(launch, both):
    launch.write(f"{LIBRARY}/heavy.py", "import time; LOADED = time.monotonic_ns()")
    launch.write("pkg/__init__.py", "from . import model")
    launch.write(
        "pkg/model.py", "import heavy, time\nclass Net: pass\nLOADED = time.monotonic_ns()"
    )
    launch.write("t.py", "import pkg\nprint(pkg.model.heavy.LOADED, pkg.model.LOADED)")
    warm, _ = both("--", "t.py", same=False)
    (library0, own0), (library1, own1) = (warm.log(rank).split() for rank in range(2))
    assert library0 == library1 and own0 != own1


def test_preloading_stops_where_the_script_could_affect_an_import(launch, both):
    launch.write(f"{LIBRARY}/reads.py", "import os; MODE = os.environ.get('MODE')")
    launch.write("setup_env.py", "import os\nos.environ['MODE'] = 'fast'")
    launch.write("t.py", "import json\nimport setup_env\nimport reads\nprint(reads.MODE)")
    warm, _ = both("--", "t.py")
    assert warm.log() == "fast\n" and "setup_env.py:2" in warm.started["stopped"]


@pytest.mark.parametrize(
    ("library", "use", "why"),
    [
        ("X = os.environ.get('LOCAL_RANK')", "print(lib.X)", "reads LOCAL_RANK"),
        ("X = 'WORLD_SIZE' in os.environ", "print(lib.X)", "reads WORLD_SIZE"),
        ("X = sys.argv[1:]", "print(lib.X)", "reads sys.argv"),
        ("X = os.getpid()", "print(lib.X == os.getpid())", "process id"),
        (
            "import tempfile; X = tempfile.TemporaryDirectory()",
            "os.mkdir(lib.X.name + '/mine')",
            "when it is imported",
        ),
        (
            "from concurrent.futures import *; X = ThreadPoolExecutor(1); X.submit(int).result()",
            "print(lib.X.submit(int).result(30))",
            "starts a thread",
        ),
        (
            "import ctypes; c = ctypes.CDLL(None); c.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.pause, None)",
            "print(len(os.listdir('/proc/self/task')))",
            "leaves a thread",
        ),
        ("X = open('/dev/zero', 'rb')", "print(lib.X.tell())", "keeps /dev/zero open"),
        ("import random; random.seed(3)", "print(lib.random.random())", "random generator"),
        ("open('imported', 'a').write('x')", "", "writes a file"),
        ("import mine", "print(lib.mine.X)", "mine.py is the user's own"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unsafe_import_is_left_to_each_rank(launch, both, library, use, why):
    launch.write(f"{LIBRARY}/lib.py", f"import os, sys\nprint('loading')\n{library}")
    launch.write("mine.py", "import os; X = os.environ.copy()['RANK']")
    launch.write("t.py", f"import os, decimal\nimport lib\n{use}")
    warm, _ = both("job.args.n=${rank}", "--", "t.py")
    assert why in warm.started["stopped"] and "import decimal" in warm.started["preloaded"]
    assert not Path("imported").exists() or Path("imported").read_text() == "xxxx"


def test_ranks_and_restarts_draw_their_own_random_numbers(launch):
    launch.write(f"{LIBRARY}/lib.py", "import numpy; G = numpy.random.default_rng()")
    launch.write(
        "t.py",
        """
        import os, random, numpy.random, torch, torch.distributed as dist
        import lib
        dist.init_process_group("gloo")
        print(random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item(), lib.G.random())
        dist.barrier()
        raise SystemExit(os.environ["LAUNCH_ATTEMPT"] == "0")
        """,
    )
    run = launch("restart.max=1", "--", "t.py", ranks=2, env={"PYTHONPATH": LIBRARY})
    assert "import torch" in run.events("ranks_started")[1]["preloaded"]
    assert (
        len(
            {
                n
                for rank in (0, 1)
                for attempt in (0, 1)
                for n in run.log(rank, attempt=attempt).split()
            }
        )
        == 16
    )


def test_a_restart_reads_the_users_code_again(launch):
    launch.write(
        "t.py",
        "import json\nimport helper\nprint(helper.X)\nopen('helper.py', 'w').write('X = 22')\nexit(helper.X == 1)",
    )
    launch.write("helper.py", "X = 1")
    assert launch("restart.max=1", "--", "t.py").log(attempt=1) == "22\n"


def test_the_users_names_win_over_ours_and_the_standard_librarys(launch, both):
    for name in ("launcher", "json", "socket", "random"):
        launch.write(f"{name}.py", f"X = 'my {name}'")
    launch.write(
        "t.py",
        "import launcher, json, socket, random\nprint(launcher.X, json.X, socket.X, random.X)",
    )
    assert both("--", "t.py")[0].log() == "my launcher my json my socket my random\n"


def test_the_users_sitecustomize_runs_in_each_rank(launch, both):
    launch.write("site/sitecustomize.py", "import os; print('site', os.environ['RANK'])")
    launch.write("t.py", "import sitecustomize; print(sitecustomize.__file__)")
    assert both("--", "t.py", env={"PYTHONPATH": "site"})[0].log(1).startswith("site 1\n")


def test_training_with_workers_gives_the_same_weights(launch, both):
    launch.write(
        "t.py",
        """
        import multiprocessing, torch, torch.distributed as dist
        from torch.utils.data import DataLoader, DistributedSampler

        def double(x): return 2 * x

        if __name__ == "__main__":
            dist.init_process_group("gloo")
            torch.manual_seed(0)
            data, model = torch.randn(64, 4), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            optimizer = torch.optim.Adam(model.parameters())
            for batch in DataLoader(data, 8, sampler=DistributedSampler(data), num_workers=1):
                model(batch).square().mean().backward()
                optimizer.step()
            print(model.module.weight.tolist())
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(double, [1, 2]))
            dist.destroy_process_group()
        """,
    )
    warm, _ = both("--", "t.py")
    assert "import torch._dynamo" in warm.started["preloaded"] and warm.log().endswith("[2, 4]\n")


def test_a_variable_set_for_a_late_import_is_seen_by_it(launch):
    launch.write(
        "t.py",
        """
        import os, torch
        os.environ["TORCHDYNAMO_VERBOSE"] = "1"
        torch.optim.SGD([torch.ones(1)])
        print(torch._dynamo.config.verbose)
        """,
    )
    run = launch("--", "t.py")
    assert run.log() == "True\n" and "import torch" in run.events("ranks_started")[0]["preloaded"]


def test_a_parallel_torch_op_at_import_does_not_hang_the_ranks(launch):
    launch.write(f"{LIBRARY}/lib.py", "import torch; X = torch.ones(2000, 2000).add(1).sum()")
    launch.write("t.py", "import lib, torch\nprint(torch.ones(2000, 2000).add(1).sum() == lib.X)")
    run = launch("--", "t.py", ranks=2, env={"PYTHONPATH": LIBRARY, "OMP_NUM_THREADS": "2"})
    assert run.log(1) == "tensor(True)\n"


def test_another_venv_without_us(launch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    launch.write(
        "t.py",
        "import importlib.util, sys\nprint(sys.prefix, importlib.util.find_spec('launcher'))\n1 / 0",
    )
    python = str(launch.folder / "other/bin/python")
    assert launch.plan("--", "t.py", env={"PYTHON_EXEC": python})["python"] == python
    run = launch("job.python=other/bin/python", "--", "t.py", code=1)
    assert run.log() == f"{launch.folder}/other None\n" and run.cause["location"]["line"] == 3
    assert run.events("ranks_started")[0]["warm"]


def test_a_python_built_for_an_old_c_library(launch):
    """As conda's and uv's are."""
    launch.write("old/sitecustomize.py", "import os; del os.memfd_create, os.splice")
    launch.write("t.py", "print('ran')\n1 / 0")
    run = launch("--", "t.py", env={"PYTHONPATH": str(launch.folder / "old")}, code=1)
    assert run.events("ranks_started")[0]["warm"] and run.log() == "ran\n"
    assert run.cause["location"]["line"] == 2 and run.log(name="error.json")


def test_what_cannot_be_forked_starts_cold_and_says_why(launch):
    launch.write("python.sh", f'#!/bin/sh\necho wrapped $RANK; exec {sys.executable} -I "$@"')
    launch.write("t.py", "print('ran')")
    for word, why in (
        ("job.python=./python.sh", "is a script"),
        ("job.env.OMP_NUM_THREADS=1${rank}", "OMP_NUM_THREADS"),
        ("job.wrapper=env", "job.wrapper"),
    ):
        run = launch(word, "--", "t.py", ranks=2)
        assert (
            re.search(why, json.dumps(run.events("ranks_started"))) and run.out.count("ran\n") == 2
        )
