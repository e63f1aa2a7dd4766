"""A program cannot tell that it is observed, and is not blamed for what it got over."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import ROOT, wait_until

WAIT = (
    "import os, time\ndef wait(name='go'):\n    while not os.path.exists(name): time.sleep(0.01)\n"
)


@pytest.fixture
def as_in_python(launch, both):
    """Warm and cold, the script prints what it prints under plain `python`."""

    def run(source, *words):
        launch.write("t.py", source)
        plain = launch.spawn([sys.executable, *(words or ["t.py"])]).wait(0)
        warm, _ = both("--", *(words or ["t.py"]), ranks=1)
        assert (warm.log(), warm.cause) == (plain.out, None)

    return run


def test_what_is_patched_keeps_its_identity(as_in_python):
    as_in_python(
        """
        import copy, inspect, os, pickle, signal, sys, cloudpickle
        from sys import exit
        class Holder:
            leave = sys.exit
        for each in (sys.exit, os._exit):
            print(each, each.__name__, each.__module__, each.__doc__, inspect.isbuiltin(each))
            print(inspect.signature(each), pickle.loads(pickle.dumps(each)) is each, copy.deepcopy(each) is each)
        print(pickle.loads(cloudpickle.dumps(lambda: exit))() is exit, Holder().leave is exit)
        try: exit(3)
        except SystemExit as error: print(error.code)
        """
    )


@pytest.mark.parametrize(
    "source",
    [
        "import atexit, sys\n@atexit.register\ndef finish():\n    try: 1 / 0\n    except Exception: sys.excepthook(*sys.exc_info())\n    print('saved')",
        "import sys\ntry: 1 / 0\nexcept Exception: sys.excepthook(*sys.exc_info())\nprint('on')",
        "import sys\ntry: 1 / 0\nexcept Exception as error: sys.last_value = error",
        "import sys\ntry: 1 / 0\nexcept Exception as error: sys.last_value = error\nsys.exit(0)",
        "import code\ncode.InteractiveInterpreter().runsource('1 / 0')\ncode.InteractiveInterpreter().runsource('def (')",
        "import threading\nthread = threading.Thread(target=[].pop); thread.start(); thread.join()",
    ],
    ids=["in an exit handler", "printed", "last_value", "then exit", "console", "in a thread"],
)
def test_an_exception_that_was_handled_is_no_failure(launch, source):
    run = launch("--", launch.write("t.py", source))
    assert run.cause is None and not run.log(name="error.json")


def test_nor_is_pytests_xfail(launch):
    launch.write("test_a.py", "import pytest\n@pytest.mark.xfail\ndef test_known(): assert 0")
    assert "1 xfailed" in launch("--", "-m", "pytest", "-q", "test_a.py").log()


@pytest.mark.parametrize(
    "hides",
    [
        "atexit.register(os._exit, 0)",
        "sys.excepthook = lambda *error: os._exit(0)",
        "sys.excepthook = lambda *error: sys.exit(0)",
    ],
)
def test_an_uncaught_exception_is_a_failure_though_the_exit_code_is_0(launch, hides):
    launch.write("t.py", f"import atexit, os, sys\n{hides}\nraise ValueError('no')")
    run = launch("--", "t.py", code=1)
    assert run.blame == ("exception", [0]) and run.cause["location"]["line"] == 3


@pytest.mark.parametrize(
    "source",
    [
        "try: fail()\nfinally: print()",
        "try: fail()\nexcept KeyError: pass",
        "try: fail()\nexcept ValueError: raise",
        "try: fail()\nexcept ValueError as error: raise",
        "try: fail()\nexcept ValueError as error: raise error",
        "with open(__file__), open(__file__): fail()",
        "for n in range(999): [fail() for _ in range(n // 900)]",
    ],
)
def test_whichever_way_it_leaves_the_program(launch, source):
    head = "import atexit, os\natexit.register(os._exit, 0)\ndef fail(): raise ValueError('no')\n"
    run = launch("--", launch.write("t.py", head + source), code=1)
    assert run.cause["summary"] == "rank 0 raised ValueError: no"


@pytest.mark.parametrize("last", [256, 65536])
def test_descriptors_may_be_closed_and_their_numbers_used_again(launch, last):
    launch.write(
        "t.py",
        WAIT + f"import socket\nos.closerange(3, {last})\n"
        "pairs = [socket.socketpair() for _ in range(400)]\nprint('reused')\nwait()\n"
        "if os.fork() == 0:\n    [a.send(b'child') for a, b in pairs]\n    os._exit(0)\n"
        "print(os.wait()[1], {b.recv(99) for a, b in pairs})\n1 / 0",
    )
    run = launch.start("timeouts.stall=1", "--", "t.py").until("reused")
    launch.cli("dump", run.dir)
    Path("go").touch()
    assert run.wait(1).log() == "reused\n0 {b'child'}\n" and run.blame == ("exception", [0])


def test_a_handler_for_every_signal_hears_none_of_ours(launch):
    launch.write(
        "t.py",
        """
        import ctypes, os, signal
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, lambda number, frame: print("heard", number))
        os.mkfifo("gate")
        print("ready")
        ctypes.PyDLL(None).open(b"gate", os.O_RDONLY)  # holds the GIL while it waits
        """,
    )
    run = launch.start("--", "t.py").until("ready")
    launch.cli("dump", run.dir)
    open("gate", "w").close()
    assert run.wait(0).log() == "ready\n"


def test_a_colon_in_the_path_that_we_are_installed_at(launch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    (packages,) = Path("venv/lib").glob("python3.*/site-packages")
    shutil.copytree(ROOT / "launcher", packages / "launcher")
    (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
    os.rename("venv", "12:30")
    launch.write("t.py", "import os\nprint(os.getenv('RANK'), file=open('ran', 'a'))\nwait = 1 / 0")
    for how in ("true", "false"):
        words = [f"job.warm_start={how}", f"run.dir={how}", "--", "t.py"]
        run = launch.spawn([launch.folder / "12:30/bin/python", "-m", "launcher", *words], how)
        assert run.wait(1).cause["location"]["line"] == 3 and run.log(name="error.json")
        assert run.events("ranks_started")[0]["warm"] == (how == "true")
    assert Path("ran").read_text() == "0\n0\n"


def test_a_wrapper_that_replaces_pythonpath(launch):
    launch.write("go.sh", f"#!/bin/sh\nPYTHONPATH=src exec {sys.executable} t.py")
    waits = (
        "while not os.path.exists('go'): os.makedirs('waiting', exist_ok=True); time.sleep(0.01)"
    )
    launch.write("t.py", f"import os, sys, time\nprint(sys.path)\n{waits}")
    run = launch.start("--", "./go.sh")
    wait_until(Path("waiting").exists)
    assert "t.py:3" in launch.cli("dump", run.dir).out
    Path("go").touch()
    assert run.wait(0).log() == launch.spawn(["./go.sh"]).wait(0).out


def test_the_debug_switch_shows_what_was_swallowed(launch):
    launch.write("t.py", "import os, shutil\nshutil.rmtree(os.environ['LAUNCH_RANK_DIR'])\n1 / 0")
    launch.write("go.sh", f"#!/bin/sh\n{sys.executable} t.py 2>>kept")
    launch("--", "./go.sh", code=1)
    assert "launch debug" not in Path("kept").read_text()
    launch("--", "./go.sh", code=1, env={"LAUNCH_DEBUG": "1"})
    assert "swallowed FileNotFoundError" in Path("kept").read_text()
