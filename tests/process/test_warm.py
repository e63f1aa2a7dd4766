"""Each point of warm start, by comparing a warm run with a cold one."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import LIBRARY, wait_until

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
    warm, _ = both("job.preload=[heavy]", "job.args.n=${rank}", "--", *command, "a b")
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
    warm, cold = both("job.preload=[broken]", "--", "t.py", ranks=1, code=code)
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
        for run in both("job.preload=[lib,late]", "--", "t.py", ranks=1)
    )
    assert warm == cold and (any(warm.values()) or "daemon" in ending)


def test_libraries_load_once_and_the_users_modules_in_every_rank(launch, both):
    launch.write(f"{LIBRARY}/heavy.py", "import time; LOADED = time.monotonic_ns()")
    launch.write("pkg/__init__.py", "from . import model")
    launch.write(
        "pkg/model.py", "import heavy, time\nclass Net: pass\nLOADED = time.monotonic_ns()"
    )
    launch.write("t.py", "import pkg\nprint(pkg.model.heavy.LOADED, pkg.model.LOADED)")
    warm, _ = both("job.preload=[heavy]", "--", "t.py", same=False)
    (library0, own0), (library1, own1) = (warm.log(rank).split() for rank in range(2))
    assert library0 == library1 and own0 != own1


@pytest.mark.parametrize(
    ("library", "use"),
    [
        ("X = random.uniform(0, 1)", "open(f'drew {lib.X}', 'x')"),
        ("X = os.getpid()", "print(lib.X == os.getpid())"),
        ("X = sys.argv[1:]", "print(lib.X)"),
        ("X = ctypes.c_char_p; c = ctypes.CDLL(None); c.getenv.restype = X", "print(lib.c.getenv(b'RANK'))"),
        ("X = tempfile.TemporaryDirectory()", "os.mkdir(lib.X.name + '/mine')"),
    ],
    ids=lambda value: value[:20],
)  # fmt: skip
def test_a_package_that_nobody_vouches_for_is_left_to_each_rank(launch, both, library, use):
    launch.write(f"{LIBRARY}/lib.py", f"import ctypes, os, random, sys, tempfile\n{library}")
    launch.write("t.py", f"import os, decimal\nimport lib\nimport fractions\n{use}")
    warm, _ = both("job.args.n=${rank}", "--", "t.py")
    assert warm.started["preloaded"] == ["import os", "import decimal"]
    assert warm.started["stopped"].startswith("t.py:2 imports lib, which nobody vouches for")


def test_so_a_restart_sees_the_files_that_it_reads(launch):
    launch.write(f"{LIBRARY}/mine.py", "STEP = open('checkpoint').read()")
    launch.write("checkpoint", "0")
    launch.write(
        "t.py",
        "import mine, pathlib\nprint(mine.STEP)\npathlib.Path('checkpoint').write_text('100')\nexit(mine.STEP == '0')",
    )
    run = launch("restart.max=1", "--", "t.py", env={"PYTHONPATH": LIBRARY})
    assert run.log(attempt=1) == "100\n" and run.events("ranks_started")[1]["warm"]


@pytest.mark.parametrize(
    ("library", "use", "why"),
    [
        ("X = os.environ.get('LOCAL_RANK')", "print(lib.X)", "lib reads LOCAL_RANK"),
        ("X = 'WORLD_SIZE' in os.environ", "print(lib.X)", "lib reads WORLD_SIZE"),
        ("X = {k: v for k, v in os.environ.items() if k[:4] == 'LIB_'}", "print(lib.X)", "lib reads LIB_SEED"),
        ("os.getenv('RANK'); raise ImportError('in each rank')", "", "lib reads RANK"),
        ("from concurrent.futures import *; X = ThreadPoolExecutor(1); X.submit(int).result()", "print(lib.X.submit(int).result(30))", "leaves a thread"),
        ("import ctypes; c = ctypes.CDLL(None); c.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.pause, None)", "print(len(os.listdir('/proc/self/task')))", "leaves a thread"),
        ("X = open('/dev/zero', 'rb')", "print(lib.X.tell())", "keeps /dev/zero open"),
        ("import tempfile; X = tempfile.TemporaryDirectory(dir='.', prefix='scratch')", "os.mkdir(lib.X.name + '/mine')", "keeps a temporary folder"),
        ("import mine", "print(lib.mine.X)", "lib imports your mine.py"),
        ("import optional", "print(lib.optional.X)", "lib imports optional, which nobody vouches for"),
    ],
    ids=lambda value: value[:20],
)  # fmt: skip
def test_a_vouched_package_that_turns_out_unsafe_is_caught(launch, both, library, use, why):
    launch.write(f"{LIBRARY}/lib.py", f"import os, sys\nprint('loading')\n{library}")
    for name in ("mine.py", f"{LIBRARY}/optional.py"):
        launch.write(name, "import os; X = os.environ.copy()['RANK']")
    launch.write(
        "t.py", f"import os, decimal\ntry: import lib\nexcept ImportError as e: print(e)\n{use}"
    )
    warm, _ = both("job.preload=[lib]", "job.env.LIB_SEED=${rank}", "--", "t.py")
    assert why in warm.started["stopped"] and "import decimal" in warm.started["preloaded"]
    assert not list(Path().glob("scratch*"))


@pytest.mark.parametrize(
    ("optional", "is_preloaded"),
    [
        ("import os\ndef where(): return os.path.dirname(__file__)\nos.environ['AT'] = where()", True),
        ("import os\nX = os.getenv('RANK')", False),
        ("import os\ndef where(): return os.getpid()", False),
        ("import os\nsystem = os\nX = system.getpid()", False),
        ("from os import getpid\nX = getpid()", False),
        ("X = open('t.py').read()", False),
        ("import random", False),
    ],
    ids=["paths", "RANK", "in a function", "an alias", "from", "a file", "an import"],
)  # fmt: skip
@pytest.mark.quick_cases("paths", "in a function")
def test_an_optional_module_that_only_works_out_paths_needs_nobodys_word(
    launch, both, optional, is_preloaded
):
    launch.write(f"{LIBRARY}/lib.py", "import optional")
    launch.write(f"{LIBRARY}/optional.py", optional)
    launch.write("t.py", "import os, lib\nprint(os.getenv('AT'))")
    warm, _ = both("job.preload=[lib]", "--", "t.py")
    assert ("import lib" in warm.started["preloaded"]) == is_preloaded


def test_the_rest_of_a_package_whose_first_file_is_plain_is_not_trusted(launch, both):
    launch.write(f"{LIBRARY}/lib.py", "import optional.sdk")
    launch.write(f"{LIBRARY}/optional/__init__.py", "")
    launch.write(f"{LIBRARY}/optional/sdk.py", "import os; PID = os.getpid()")
    launch.write("t.py", "import os, lib\nprint(lib.optional.sdk.PID == os.getpid())")
    assert both("job.preload=[lib]", "--", "t.py")[0].log() == "True\n"


def test_an_import_sees_the_same_program_and_gives_the_same_warnings(launch, both):
    launch.write(
        f"{LIBRARY}/lib.py",
        """
        import os, sys, warnings
        X = getattr(sys.modules["__main__"], "__file__", None), sys.argv[0], sys.path, os.getcwd()
        warnings.warn("old", DeprecationWarning, stacklevel=2)
        """,
    )
    launch.write("t.py", "import json\nimport lib\nprint(lib.X)")
    for command in (["t.py"], ["-m", "t"]):
        warm, _ = both("job.preload=[lib]", "--", *command)
        assert "import lib" in warm.started["preloaded"]
        assert "t.py:2: DeprecationWarning: old" in warm.log(1, "stderr.log")


HANGS = "import os, time\nprint('locking')\nwhile not os.path.exists('go'): time.sleep(0.01)"


@pytest.mark.slow
def test_an_import_that_hangs_gets_the_same_verdict(launch):
    launch.write(f"{LIBRARY}/lib.py", HANGS)
    launch.write("t.py", "import json\nimport lib")
    for how in ("true", "false"):
        words = f"job.warm_start={how}", "job.preload=[lib]", "timeouts.silence=3", "--", "t.py"
        run = launch(*words, ranks=2, env={"PYTHONPATH": LIBRARY}, code=1)
        assert run.blame == ("hang", [0, 1]) and run.cause["location"]["line"] == 2
        assert "lib.py" in run.cause["stacks"][0]["text"] and run.log(1) == "locking\n"


def test_a_slow_import_shows_its_output_and_its_stack_and_goes_on(launch):
    launch.write(f"{LIBRARY}/lib.py", HANGS)
    launch.write("t.py", "import json\nimport lib\nprint('in')")
    run = launch.start("job.preload=[lib]", "--", "t.py", ranks=2, env={"PYTHONPATH": LIBRARY})
    wait_until(run.log)
    assert "t.py:2" in launch.cli("dump", run.dir).out
    Path("go").touch()
    assert run.wait(0).log(1) == "locking\nin\n"
    assert "import lib" in run.events("ranks_started")[0]["preloaded"]


def test_a_plugin_vouches_and_renews(launch):
    launch.write(f"{LIBRARY}/dice.py", "import random; ROLL = random.random()")
    launch.write(f"{LIBRARY}/tracker.py", "import os; PID = os.getpid()")
    launch.write(
        f"{LIBRARY}/vouch.py",
        """
        from pathlib import Path
        from launcher.hookspecs import Preload
        from launcher.hookspecs import hookimpl

        @hookimpl
        def launch_preload():
            return Preload(["dice"], ["tracker"], Path(__file__).with_name("renew.py"))
        """,
    )
    launch.write(
        f"{LIBRARY}/renew.py",
        """
        import random, sys
        def install(observer):
            observer.after_fork.append(lambda: setattr(sys.modules["dice"], "ROLL", random.random()))
        """,
    )
    launch.write(f"{LIBRARY}/vouch-1.dist-info/METADATA", "Name: vouch\nVersion: 1")
    launch.write(f"{LIBRARY}/vouch-1.dist-info/entry_points.txt", "[launch.plugins]\nvouch = vouch")
    launch.write(
        "t.py", "import os, tracker, dice\nassert tracker.PID == os.getpid()\nprint(dice.ROLL)"
    )
    run = launch("--", "t.py", ranks=2, env={"PYTHONPATH": str(launch.folder / LIBRARY)})
    assert run.events("ranks_started")[0]["preloaded"] == ["import os", "import dice"]
    assert run.log(0) != run.log(1)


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
