"""What an agent does beside running ranks: collecting processes, closing links, serving listeners."""

import sys
from pathlib import Path

import psutil
import pytest
from harness import wait_until


def with_plugin(launch, source):
    """Returns the variables with which `launch` finds it."""
    launch.write("site/odd.py", source)
    launch.write("site/odd-1.dist-info/METADATA", "Name: odd\nVersion: 1")
    launch.write("site/odd-1.dist-info/entry_points.txt", "[launch.plugins]\nodd = odd")
    return {"PYTHONPATH": str(launch.folder / "site")}


COLLECTS_LATE = """
    import os, subprocess, threading, time
    from launcher.hookspecs import hookimpl

    def start():
        return subprocess.Popen(["sh", "-c", "exit 3"], start_new_session={own_session})

    def collect(process):
        while not os.path.exists("collect"):
            time.sleep(0.01)
        with open("code.tmp", "w") as file:
            file.write(str(process.wait()))
        os.rename("code.tmp", "code")

    @hookimpl
    def launch_event(event):
        if event["event"] != "ranks_started":
            return
        started = []
        if {thread_has_ended}:  # which hands its children to the agent's main thread
            thread = threading.Thread(target=lambda: started.append(start()))
            thread.start()
            thread.join()
        else:
            started.append(start())
        os.waitid(os.P_PID, started[0].pid, os.WEXITED | os.WNOWAIT)
        open("exited", "w").close()
        collect(started[0])
"""

LEAVES_ORPHANS = """
    until [ -e exited ]; do sleep .05; done
    for n in 1 2 3 4 5; do
        (sleep .05 & echo $! >>orphans)
        (setsid sleep .05 & echo $! >>orphans)
    done
    touch orphaned
    until [ -e go ]; do sleep .05; done
"""


@pytest.mark.parametrize("own_session", [False, True], ids=["same_session", "own_session"])
@pytest.mark.parametrize("thread_has_ended", [False, True], ids=["live_thread", "ended_thread"])
def test_a_plugin_gets_its_subprocess_status_while_orphans_of_ranks_are_collected(
    launch, own_session, thread_has_ended
):
    source = COLLECTS_LATE.format(own_session=own_session, thread_has_ended=thread_has_ended)
    run = launch.start("--", "sh", "-c", LEAVES_ORPHANS, env=with_plugin(launch, source))
    wait_until(Path("orphaned").exists, "the rank to leave orphans", timeout=30)
    orphans = [int(word) for word in Path("orphans").read_text().split()]
    wait_until(lambda: not any(map(psutil.pid_exists, orphans)), "the orphans to be collected")
    launch.write("collect", "")
    wait_until(Path("code").exists, "the plugin to collect its subprocess")
    launch.write("go", "")
    run.wait(0)
    assert Path("code").read_text() == "3"


ENDS_WHILE_THE_AGENT_LOOKS = """
    import os, subprocess, threading, time
    from launcher.hookspecs import hookimpl

    asked, started = threading.Event(), []

    class Slow(subprocess.Popen):
        @property
        def pid(self):
            known = vars(self).get("id")
            if not known and threading.current_thread() is threading.main_thread():
                asked.set()
                while os.path.exists(f"/proc/self/task/{thread.native_id}"):
                    time.sleep(0.01)
            return known

        @pid.setter
        def pid(self, pid):
            if pid:
                asked.wait(1)
            self.id = pid

    thread = threading.Thread(target=lambda: started.append(Slow("false", start_new_session=True)))

    @hookimpl
    def launch_event(event):
        if event["event"] == "ranks_started":
            thread.start()
            thread.join()
            time.sleep(0.5)  # in which the agent must not collect it
            with open("codes", "w") as file:
                print(started[0].wait(), file=file)
"""


def test_a_plugin_gets_the_status_of_a_subprocess_that_ends_with_the_thread_that_starts_it(launch):
    env = with_plugin(launch, ENDS_WHILE_THE_AGENT_LOOKS)
    launch("--", "sh", "-c", "until [ -s codes ]; do sleep .05; done", env=env)
    assert Path("codes").read_text() == "1\n"


BESIDE_A_TRAINER = f"""
    {sys.executable} trainer.py &
    until [ -e training ]; do sleep .05; done
    touch before
    until [ -e start ]; do sleep .05; done
    for n in $(seq 20); do {sys.executable} -c pass; done
    touch after
    wait $!
    code=$?
    {sys.executable} -c pass
    exit $code
"""

TRAINER = """
    import os, time
    open("training", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.02)
    raise ValueError("from the trainer")
"""


def test_short_python_commands_beside_a_trainer_cost_the_agent_no_descriptors(launch):
    launch.write("trainer.py", TRAINER)
    run = launch.start("--", "sh", "-c", BESIDE_A_TRAINER)
    wait_until(Path("before").exists, "the trainer")
    agent = run.agent()
    before = agent.num_fds()
    launch.write("start", "")
    wait_until(Path("after").exists, "the short commands")
    wait_until(lambda: agent.num_fds() <= before + 3, "descriptors to be closed", timeout=20)
    launch.write("go", "")
    assert run.wait(1).cause["error"] == "ValueError: from the trainer"


def test_a_listener_that_is_cut_off_at_the_end_is_named(launch):
    source = """
        import threading
        from launcher.hookspecs import hookimpl

        @hookimpl
        def launch_event(event):
            assert type(event) is dict
            if event["event"] == "finished":
                threading.Event().wait()
    """
    run = launch("--", "true", env=with_plugin(launch, source))
    assert "the plugin odd's listener was cut off" in run.err
    assert run.err.count("cut off") == 1 and "raised" not in run.err
