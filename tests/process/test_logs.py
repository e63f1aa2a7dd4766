import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from harness import wait_until

WAIT = "import os, sys, time\ndef wait(name='go'):\n    while not os.path.exists(name): time.sleep(0.01)\nrank = int(os.environ['RANK'])\n"


def test_no_line_is_lost_doubled_or_mixed(launch):
    launch.write(
        "t.py",
        WAIT
        + "for n in range(3000):\n    for part in (b'%d ' % rank, b'%d ' % n, b'\\xff\\r\\n'): os.write(1 + n % 2, part)\n"
        "os.write(1, b'last words'); open(f'done{rank}', 'w')\nfor r in range(4): wait(f'done{r}')\nos.kill(os.getpid(), 9)",
    )
    run = launch("--", "t.py", ranks=4, code=137, stderr=subprocess.STDOUT)
    shown = run.files[0].read_bytes().split(b"\n")
    for rank in range(4):
        own = [
            line.removeprefix(b"[rank %d] " % rank)
            for line in shown
            if line.startswith(b"[rank %d] " % rank)
        ]
        assert sorted(own) == sorted(
            [b"%d %d \xff\r" % (rank, n) for n in range(3000)] + [b"last words"]
        )
        kept = (run.dir / f"attempt_0/{rank}/stdout.log").read_bytes()
        assert (
            kept
            == b"".join(b"%d %d \xff\r\n" % (rank, n) for n in range(0, 3000, 2)) + b"last words"
        )


def test_a_huge_line_stays_whole_and_memory_stays_flat(launch):
    launch.write(
        "t.py",
        WAIT
        + "for _ in range(50): os.write(1, str(rank).encode() * 2**20)\nprint(); print('end', file=sys.stderr); wait()",
    )
    run = launch.start("--", "t.py", ranks=2)
    wait_until(lambda: run.files[0].stat().st_size > 100 * 2**20)
    for process in (psutil.Process(run.process.pid), run.agent()):
        peak = next(
            line
            for line in Path(f"/proc/{process.pid}/status").read_text().split("\n")
            if "VmHWM" in line
        )
        assert int(peak.split()[1]) < 60 * 1024
    Path("go").touch()
    assert sorted(run.wait(0).out.splitlines()) == [
        f"[rank {r}] " + str(r) * 50 * 2**20 for r in range(2)
    ]


def test_output_appears_as_it_is_printed(launch):
    launch.write(
        "t.py",
        WAIT
        + "print('line'); print('\\r10%', end='', file=sys.stderr); wait(); print('\\r99%', file=sys.stderr)",
    )
    run = launch.start("--", "t.py", ranks=2).until("] line\n", 2).until("] 10%", 2)
    Path("go").touch()
    assert run.wait(0).err.count("] 99%\n") == 2 and run.log(1, "stderr.log").split() == [
        "10%",
        "99%",
    ]


def test_routing(launch):
    run = launch(
        "logs.console=0:1,1:3",
        "logs.file=*:all,2:stderr",
        "logs.prefix=${local_rank}> ",
        "--",
        "sh",
        "-c",
        "echo out; echo err >/dev/stderr; echo more >/dev/stderr",
        ranks=3,
    )
    assert sorted(run.out.splitlines()) == ["0> out", "1> out"]
    assert run.err.splitlines()[:-1] == ["1> err", "1> more"]
    assert (run.log(0), run.log(2), run.log(2, "stderr.log")) == ("out\n", "", "err\nmore\n")


def test_a_closed_console_does_not_end_the_job(launch):
    run = launch.start("--", "seq", "200000", ranks=2, stdout=subprocess.PIPE)
    run.process.stdout.readline()
    run.process.stdout.close()
    assert "stdout is closed" in run.wait(0).err and run.log(1).endswith("\n200000\n")


def test_a_blocked_console_does_not_stall_the_job(launch):
    run = launch.start("--", "seq", "200000", ranks=2, stdout=subprocess.PIPE)
    wait_until((run.dir / "report.json").exists)
    assert len(run.process.communicate()[0].splitlines()) == 400000


def test_a_blocked_console_does_not_hold_up_a_signal(launch):
    run = launch.start("--", "sh", "-c", "seq 200000; sleep 600", stdout=subprocess.PIPE)
    wait_until(lambda: run.log().endswith("\n200000\n"))
    run.send(signal.SIGTERM)
    assert run.wait(143).report["state"] == "cancelled"
    run.process.stdout.close()


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_full_disk_is_reported_and_the_job_goes_on(launch):
    os.mkdir("small")
    script = (
        'mount -t tmpfs -o size=1m none small && "$@"; s=$?; cp small/run/report.json .; exit $s'
    )
    launch.write("t.py", "for _ in range(3000): print('x' * 1000)\nopen('finished', 'w')")
    run = launch(
        "--", "t.py", run_dir="small/run", before=["unshare", "--mount", "sh", "-c", script, "-"]
    )
    assert Path("finished").exists() and "No space left on device" in run.err
    assert "could not be written" in Path("report.json").read_text()


def test_stdin_reaches_a_single_rank(launch):
    launch.write("t.py", "x = input()\nbreakpoint()\nprint('after')")
    launch.write("input", "hello\np x * 2\nc\n")
    with open("input") as stdin:
        run = launch("--", "t.py", stdin=stdin)
    assert "hellohello" in run.out and "after" in run.out


def test_status_logs_and_cancel(launch):
    launch.write("t.py", WAIT + "print('one', rank); wait(); print('two', rank); wait('never')")
    run = launch.spawn([launch.command, "topology.processes_per_node=2", "--", "t.py"]).until(
        "one", 2
    )
    assert ": running" in launch.cli("status").out
    follower = launch.spawn([launch.command, "logs", "--follow", "--rank", "1"]).until("one 1")
    Path("go").touch()
    follower.until("two 1\n")
    assert "cancelled" in launch.cli("cancel").out
    run.wait(143)
    assert follower.wait(0).out == "one 1\ntwo 1\n"
    assert (
        "[rank 0] one 0\n" in launch.cli("logs").out and ": cancelled" in launch.cli("status").out
    )
    assert "no rank 5" in launch.refuses("logs", "--rank", "5")
    assert "no run in nowhere" in launch.refuses("status", "nowhere")
