import sys
import termios
import time

from test_terminal import terminal  # noqa: F401

import launcher


def test_q_quits_top_and_leaves_the_job_and_the_terminal_alone(launch, terminal):  # noqa: F811
    run = launch.start("--", "sh", "-c", "echo up; until [ -e go ]; do sleep 0.1; done").until("up")
    before = termios.tcgetattr(terminal.theirs)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.theirs)
    command = ["setsid", "--ctty", launch.command, "top", run.dir]
    top = launch.spawn(command, env={"TERM": "xterm"}, **streams)
    terminal.until("attempt 0")
    with open(terminal.ours, "wb", closefd=False) as keyboard:
        keyboard.write(b"q")
    top.wait(0)
    assert termios.tcgetattr(terminal.theirs) == before and run.process.poll() is None
    launch.write("go", "")
    run.wait(0)


def test_an_override_extends_every_trial_of_a_sweep_that_has_succeeded(launch):
    launch.cli("--multirun", "job.arg_style=hydra", "+job.args.lr=1,2", "--", "echo")
    (sweep,) = launch.folder.glob("runs/sweep-*")
    assert "no trial left" in launch.cli("resume", sweep).out
    assert "no trial left" in launch.cli("resume", sweep, "restart.max=3").out
    out = launch.cli("resume", sweep, "job.args.epochs=200").out
    assert "+lr=1 epochs=200" in out and "+lr=2 epochs=200" in out


def test_the_bars_of_several_ranks_share_a_line_in_a_notebook(launch, capsys):
    def work():
        for step in range(5):
            print(f"\r{step * 25}%", end="", file=sys.stderr, flush=True)
            time.sleep(0.15)
        sys.stderr.write("\r100%\n")  # in one piece, or another bar could be drawn over it

    launcher.run(work, overrides=["topology.processes_per_node=2"])
    lines = [line for line in capsys.readouterr().err.split("\n") if "%" in line]
    assert len(lines) == 2 and all(line.endswith("100%") for line in lines)
