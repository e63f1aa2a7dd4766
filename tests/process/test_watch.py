"""`launch --watch`, and the debugger in a rank on another host."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import LIBRARY, wait_until
from reruns import RESTS
from test_terminal import terminal  # noqa: F401


def watch(launch, *words, **options):
    return launch.start("--watch", *words, stdin=subprocess.PIPE, **options).until(RESTS)


def press(run, key):
    run.process.stdin.write(key)
    run.process.stdin.flush()


def save_in_place(name, text):
    """In one write. A look between truncating and writing would find an empty file, and run it."""
    with open(name, "r+") as file:
        file.write(text.ljust(os.path.getsize(name), "\n"))


def save_by_renaming(name, text):
    Path(f"{name}.swp").write_text(text)
    os.rename(f"{name}.swp", name)


def test_a_save_runs_it_again_and_the_last_run_is_how_it_ends(launch):
    launch.write("helper.py", "VALUE = 1 / 0")
    launch.write("unused.py", "")
    run = watch(launch, "--", launch.write("t.py", "import helper; print(helper.VALUE)"), ranks=2)
    assert "helper.py:1" in run.err and not (run.dir / "report.json").exists()
    launch.write("unused.py", "1"), save_in_place("t.py", Path("t.py").read_text())
    save_in_place("helper.py", "VALUE = (")
    run.until("helper.py:1: SyntaxError")
    save_by_renaming("helper.py", "VALUE = 'mended'")
    run.until(RESTS, 2)
    press(run, b"\n")
    run.until(RESTS, 3)
    press(run, b"q")
    assert run.wait(0).report["attempts"] == 3 and run.log(1, attempt=2) == "mended\n"


def test_a_save_does_not_interrupt_and_what_the_job_writes_starts_nothing(launch):
    script = """
        import os, random, sys, time
        open("made.py", "w").write(f"X = {random.random()}"), __import__("made")
        print("first")
        while not os.path.exists("go"): time.sleep(0.02)
    """
    run = launch.start("--watch", "timeouts.watch=2", "--", launch.write("t.py", script))
    run.until("first")
    launch.write("t.py", script.replace("first", "second"))
    Path("go").touch()
    assert run.wait(0).report["attempts"] == 2 and "timeouts.watch" in run.err
    assert (run.log(attempt=0), run.log(attempt=1)) == ("first\n", "second\n")


def test_a_module_that_the_job_generates_does_not_run_it_for_ever(launch):
    launch.write("stamp.py", "")
    script = "import time\nopen('stamp.py', 'w').write(f'AT = {time.time()}')\nimport stamp"
    run = launch("--watch", "timeouts.watch=2", "--", launch.write("t.py", script))
    assert run.report["attempts"] == 3 and "stamp.py changes in every run" in run.err


def test_a_save_with_the_same_size_and_second_is_what_runs(launch):
    def save(text):
        launch.write("next", text)
        os.utime("next", (1e9, 1e9))
        os.rename("next", "rate.py")

    save("RATE = 1")
    script = launch.write("t.py", "import rate; print(rate.RATE)")
    run = watch(launch, "--", script, env={"PYTHONDONTWRITEBYTECODE": ""})
    assert list(Path("__pycache__").glob("rate.*"))
    save("RATE = 2")
    assert run.until(RESTS, 2).log(attempt=1) == "2\n"
    press(run, b"q")
    run.wait(0)


def test_a_job_file_that_is_refused_is_not_run_as_it_was_before(launch):
    launch.write("t.py", "")
    job = launch.write("job.yaml", "job: {command: [t.py]}")
    run = launch.spawn([launch.command, "--watch", job], stdin=subprocess.PIPE).until(RESTS)
    save_in_place("job.yaml", "job: {command: [t.py], nonsense: 1}")
    run.until("not running it again yet")
    press(run, b"\n")
    run.until("not running it again yet", 2)
    press(run, b"q")
    assert "succeeded" in run.wait(0).err and "running it again\n" not in run.err


def test_a_script_in_a_shell_wrapper_and_a_module_that_was_missing_are_watched(launch):
    launch.write("t.py", "print('first')")
    run = watch(launch, "--", "sh", launch.write("run.sh", f"{sys.executable} t.py"))
    save_in_place("t.py", "print('second')")
    assert run.until(RESTS, 2).log(attempt=1) == "second\n"
    press(run, b"q")
    run.wait(0)
    run = watch(launch, "--", launch.write("t.py", "import missing"))
    launch.write("missing.py", "")
    press(run.until(RESTS, 2), b"q")
    run.wait(0)


def test_an_attempt_can_be_ended_alone_and_other_commands_see_the_rest(launch):
    script = "import signal, time; signal.signal(15, signal.SIG_IGN); print('up'); time.sleep(600)"
    script = launch.write("t.py", script)
    run = launch.start(
        "--watch", "timeouts.shutdown=600", "--", script, stdin=subprocess.PIPE
    ).until("up")
    launch.write("t.py", "raise SystemExit(7)")
    run.until("runs after this attempt").send(signal.SIGQUIT)
    run.until("ended from the keyboard").send(signal.SIGQUIT)
    run.until(RESTS, 2)
    for command in ("status", "runs"):
        assert "attempt 1 failed (exit)" in launch.cli(command, launch.folder).out
    assert "watched no longer: failed" in launch.cli("cancel", run.dir).out
    assert "watched no longer" in run.wait(7).err


def test_a_new_module_that_hides_a_preloaded_one_is_imported(launch):
    run = watch(launch, "--", launch.write("t.py", "import colorsys; print(colorsys.__file__)"))
    launch.write("colorsys.py", "")
    press(run, b"\n")
    assert run.until(RESTS, 2).log(attempt=1) == f"{launch.folder}/colorsys.py\n"
    press(run, b"q")
    run.wait(0)


def test_the_template_is_kept_unless_a_fresh_start_would_differ(launch):
    for name in ("one", "two"):
        launch.write(
            f"{LIBRARY}/{name}/__init__.py",
            "import os, multiprocessing; PID, VERSION = os.getpid(), 1",
        )
    script = "import one\nprint(one.PID, one.VERSION)"
    words = "job.preload=[one,two]", "--", launch.write("t.py", script)
    run = watch(launch, *words, env={"PYTHONPATH": str(launch.folder / LIBRARY)})
    save_in_place("t.py", f"# A new first line.\n{script}")
    assert run.until(RESTS, 2).log(attempt=1) == run.log(attempt=0)
    launch.write(f"{LIBRARY}/one/__init__.py", "import os; PID, VERSION = os.getpid(), 22")
    press(run, b"\n")
    assert run.until(RESTS, 3).log(attempt=2).endswith(" 22\n")
    save_in_place("t.py", "import sys, two\nprint('one' in sys.modules)")
    assert run.until(RESTS, 4).log(attempt=3) == "False\n"
    run.send(signal.SIGINT)
    run.wait(0)


def test_hosts_keep_the_job_and_get_only_what_has_changed(launch, here):
    launch.write("old.py", "")
    script = "import os; open('result', 'a').write('.'); print(sorted(os.listdir()))"
    run = watch(launch, *here("a", "b"), "--", launch.write("t.py", script))
    os.remove("old.py"), launch.write("new/part.py", "WORD = 'sent'")
    ending = "if os.environ['RANK'] == '1': raise SystemExit(new.part.WORD)"
    save_in_place("t.py", f"{script}; import new.part\n{ending}")
    run.until(RESTS, 2)
    press(run, b"q")
    assert run.wait(1).log(1, "stderr.log", attempt=1) == "sent\n"
    assert "old.py" not in run.log(1, attempt=1)
    assert [each.name for each in (run.dir / "code").iterdir()] == ["result"]


@pytest.mark.thorough
def test_hosts_are_given_up_though_the_client_has_gone(launch, here):
    run = watch(launch, *here("a"), "timeouts.watch=3", "--", "true")
    run.send(signal.SIGKILL)
    wait_until(lambda: not launch.processes(), "the host to give the job up")
    assert "succeeded" in launch.cli("status", run.dir).out


@pytest.mark.thorough
def test_a_time_limit_ends_one_run_and_a_changed_job_file_begins_a_new_job(launch):
    job = launch.write("job.yaml", "timeouts: {job: 1}\njob: {command: [sleep, 600]}")
    run = launch.spawn([launch.command, "--watch", job], stdin=subprocess.PIPE).until(RESTS)
    assert "failed (timeout)" in run.err
    launch.write("job.yaml", "job: {command: [echo, anew]}")
    run.until(RESTS, 2)
    press(run, b"q")
    assert "anew" in run.wait(0).out and len(list(Path("runs").glob("*/report.json"))) >= 2


def test_a_watched_job_can_be_planned(launch):
    assert launch.plan("--watch", "--nproc-per-node=2", launch.write("t.py", ""))["world_size"] == 2
    assert "launch plan --watch +recipe" in launch.refuses("--watch", "+recipe=tpu_4chip")
    assert "Leave out --multirun" in launch.refuses("plan", "--watch", "--multirun", "--", "true")
    assert "detach=false" in launch.refuses("plan", "--watch", "backend.detach=true", "--", "true")


def test_what_cannot_be_watched_is_refused(launch):
    assert "Leave out --multirun" in launch.refuses("--watch", "--multirun", "--", "true")
    assert "detach=false" in launch.refuses("--watch", "backend.detach=true", "--", "true")


def test_a_rank_on_a_host_gets_the_terminal_at_a_breakpoint(here, terminal):  # noqa: F811
    source = "answer = 6\nif os.environ['RANK'] == '1': breakpoint()\nprint(f'went on {answer}')"
    terminal.start(source, *here("a", "b"), ranks=1)
    terminal.until(r"\(Pdb\)")
    os.write(terminal.ours, b"answer *= 7\n")
    terminal.until(r"\(Pdb\)", 2)
    os.write(terminal.ours, b"c\n")
    assert any("went on 42" in line for line in terminal.finish())


@pytest.mark.thorough
def test_a_breakpoint_on_a_host_ends_a_job_that_has_no_terminal(launch, here):
    run = launch(*here("a"), "--", launch.write("t.py", "breakpoint()\nprint('no')"), code=1)
    assert "had no input" in run.err


@pytest.mark.slow
def test_a_child_that_is_forked_at_a_prompt_does_not_keep_the_debugger_waiting(launch, here):
    script = """
        import os, pdb, time
        debugger = pdb.Pdb()
        debugger.rcLines = ["os.fork() or time.sleep(600)"]
        debugger.set_trace()
        print("no")
    """
    assert "had no input" in launch(*here("a"), "--", launch.write("t.py", script), code=1).err


def test_a_debugger_on_a_host_reads_the_input_that_its_command_gives_it(launch, here):
    launch.write("commands", "continue\n"), launch.write("t.py", "breakpoint()\nprint('went on')")
    command = f"{sys.executable} t.py < commands"
    assert "went on" in launch(*here("a"), "--", "sh", "-c", command).out


def test_a_prompt_that_a_failure_closes_allows_a_restart(launch, here, terminal):  # noqa: F811
    source = """
import signal, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if os.environ["RANK"] == "0":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        breakpoint()
    while not os.path.exists(os.environ["GO"]): time.sleep(0.05)
    raise ValueError
print("went on")
"""
    terminal.start(source, *here("a"), "restart.max=1", f"job.env.GO={launch.folder}/go", ranks=2)
    terminal.until(r"\(Pdb\)")
    Path("go").touch()
    assert any("went on" in line for line in terminal.finish())
