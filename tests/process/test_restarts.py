from pathlib import Path

import pytest


def test_restarts_get_a_fresh_store_and_folder(launch):
    launch.write(
        "t.py",
        """
        import os
        from launcher.store import connect
        store = connect()
        print(store.add(os.environ["RANK"], 1), os.environ["LAUNCH_RUN_ID"])
        store.wait(["0", "1"])
        exit(os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] != "2")
        """,
    )
    for store in ("tcp", "file"):
        run = launch("restart.max=5", f"store={store}", "run.id=me", "--", "t.py", ranks=2)
        assert run.report["attempts"] == 3 and {run.log(1, attempt=n) for n in range(3)} == {
            "1 me\n"
        }
        assert "restart 2 of 5" in run.err and not list(run.dir.glob("store*"))


@pytest.mark.parametrize(
    ("words", "source", "attempts", "note"),
    [
        ("restart.max=4", "exit(3)", 5, "all 4 restarts"),
        ("restart.max=4 restart.exit_codes=[4]", "exit(3)", 1, "restart.exit_codes"),
        ("restart.max=4 restart.kinds=[signal,hang]", "exit(3)", 1, "restart.kinds"),
        ("restart.max=9", "import absent", 3, "in the same way"),
        (
            "restart.max=9",
            "import torch; torch.distributed.init_process_group('gloo'); 1 / 0",
            3,
            "in the same way",
        ),
        (
            "restart.max=4",
            "import os; raise ValueError(os.environ['LAUNCH_ATTEMPT'])",
            5,
            "all 4 restarts",
        ),
    ],
)
def test_restarts_have_limits(launch, words, source, attempts, note):
    run = launch(*words.split(), "--", launch.write("t.py", source), ranks=2, code=None)
    assert run.report["attempts"] == attempts and note in run.report["notes"][0]


def test_repeated_restarts_back_off(launch):
    run = launch("restart.max=3", "restart.backoff=0.5", "--", "false", code=1)
    ended, started = run.events("attempt_ended"), run.events("attempt_started")
    assert "restart 3 of 3, in 1 s" in run.err
    assert started[3]["time"] - ended[2]["time"] >= 1


def test_restarts_leak_nothing(launch):
    launch.write(
        "t.py",
        "import os, time\nn = int(os.environ['LAUNCH_ATTEMPT'])\nprint('at', n, '.')\nwhile n in (2, 20) and not os.path.exists(str(n)): time.sleep(.01)\nexit(n < 20)",
    )
    run, counts = launch.start("restart.max=20", "restart.backoff=0", "--", "t.py"), []
    for attempt in (2, 20):
        run.until(f"at {attempt} .")
        counts.append(
            [
                process.num_fds()
                for process in sorted(launch.processes(), key=lambda p: p.create_time())
            ]
        )
        Path(str(attempt)).touch()
    assert len(counts[0]) == len(counts[1]) and sum(counts[1]) <= sum(counts[0]) + 4
    run.wait(0)


@pytest.mark.slow
def test_killed_at_random_it_ends_with_the_same_weights(launch):
    disturbed, calm = (launch("+recipe=elastic", f"job.args.kill={chance}") for chance in (0.15, 0))
    assert disturbed.report["attempts"] > 1 == calm.report["attempts"]
    assert disturbed.out.splitlines()[-1] == calm.out.splitlines()[-1]


@pytest.mark.parametrize("left", ["nothing", "a file", "a finaliser"])
def test_a_restart_waits_for_a_victims_exit_handlers_and_files_only(launch, left):
    launch.write(
        "t.py",
        f"""
        import atexit, ctypes, os, pathlib, signal, time
        if os.environ["LAUNCH_ATTEMPT"] == "0":
            raised = pathlib.Path("raised")
            if os.environ["RANK"] == "0":
                while not raised.exists(): time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)

            @atexit.register
            def save():
                raised.touch()
                time.sleep(1)
                print("saved")

            if {left == "a file"}:
                unflushed = open("unflushed", "w")
                unflushed.write("all of it")
            elif {left == "a finaliser"}:
                class Summary:
                    def __del__(self, sleep=time.sleep, open=open):
                        sleep(1)
                        with open("unflushed", "w") as file: file.write("all of it")
                summary = Summary()
            else:  # a destructor that never ends
                libc = ctypes.CDLL(None)
                libc["__cxa_atexit"](libc.pause, None, None)
            raise RuntimeError("Connection closed by peer [127.0.0.1]:1")
        """,
    )
    run = launch("restart.max=1", "timeouts.shutdown=1h", "--", "t.py", ranks=2)
    cause = run.events("attempt_ended")[0]["cause"]
    assert (cause["kind"], cause["ranks"]) == ("signal", [0]) and run.log(1) == "saved\n"
    assert left == "nothing" or Path("unflushed").read_text() == "all of it"
