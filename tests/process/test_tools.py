"""Profilers, compilers and debuggers find in a rank what they find under plain `python`."""

import importlib.util
import json
import re
import socket
import sys
from pathlib import Path

import pytest
from harness import ROOT, free_port, line_of, wait_until, without_gloos_greeting

from launcher.plugins.torch import collectives

pytestmark = pytest.mark.thorough
TOOLS = "profiler", "compiled", "exported", "c_profile", "covered", "traced", "debugged"


def needs(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")


def alone():
    """The variables with which plain `python` is a world of one."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo", **meeting}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.quick_cases("profiler", "compiled", "c_profile")
def test_a_tool_finds_what_it_finds_under_plain_python(launch, tool):
    if tool == "covered":
        needs("coverage")
    program = ROOT / "tests/support/tools.py"
    plain = launch.spawn([sys.executable, program, tool], env=alone()).wait(0)
    expected = without_gloos_greeting(plain.out)
    for is_warm in (True, False):
        run = launch(f"job.warm_start={str(is_warm).lower()}", "--", program, tool, ranks=1)
        assert run.events("ranks_started")[0]["warm"] == is_warm
        assert run.log() == expected and "has changed" not in run.err


class Editor:
    """Speaks the Debug Adapter Protocol, as an editor does."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=90)
        self.stream, self.sent = self.socket.makefile("rb"), 0

    def send(self, command, **arguments):
        self.sent += 1
        body = {"seq": self.sent, "type": "request", "command": command, "arguments": arguments}
        text = json.dumps(body)
        self.socket.sendall(f"Content-Length: {len(text)}\r\n\r\n{text}".encode())

    def until(self, name):
        """The body of the next event or response of that name."""
        while True:
            length = int(self.stream.readline().split()[1])
            self.stream.readline()
            message = json.loads(self.stream.read(length))
            if name in (message.get("event"), message.get("command")):
                return message.get("body")

    def ask(self, command, **arguments):
        self.send(command, **arguments)
        return self.until(command)


@pytest.mark.parametrize("warm", ["true", "false"])
@pytest.mark.quick_cases("true")
def test_a_rank_that_debugpy_holds_is_not_taken_to_hang(launch, warm):
    needs("debugpy")
    port = free_port()
    launch.write(
        "t.py",
        f"""
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.ones(1)
        if dist.get_rank() == 1:
            import debugpy
            debugpy.listen(("127.0.0.1", {port}))
            os.mkdir("begun")
            print("listening")
            debugpy.wait_for_client()
        while not os.path.exists("begun"): time.sleep(0.01)  # debugpy takes seconds to start
        dist.all_reduce(total)
        dist.all_reduce(total)  # here
        print(int(total))
        dist.destroy_process_group()
        """,
    )
    limits = "timeouts.hang=6", "timeouts.silence=10", "timeouts.stall=null"
    run = launch.start(f"job.warm_start={warm}", *limits, "--", "t.py", ranks=2).until("listening")
    editor, line = Editor(port), line_of("t.py", "# here")
    editor.ask("initialize", adapterID="python")
    editor.send("attach", justMyCode=True)
    editor.until("initialized")
    source = {"path": str(Path("t.py").resolve())}
    editor.ask("setBreakpoints", source=source, breakpoints=[{"line": line}])
    editor.send("configurationDone")
    thread = editor.until("stopped")["threadId"]
    (frame,) = editor.ask("stackTrace", threadId=thread)["stackFrames"]
    assert frame["line"] == line
    assert editor.ask("evaluate", expression="int(total)", frameId=frame["id"])["result"] == "2"
    # The limit passes twice over while the rank stands at the breakpoint.
    editor.send("evaluate", expression="__import__('time').sleep(12)", frameId=frame["id"])
    editor.until("evaluate")
    editor.ask("continue", threadId=thread)
    wait_until(lambda: run.log(1).endswith("4\n"), "the rank to go on")
    editor.socket.close()
    assert run.wait(0).log(0) == "4\n"


WHAT_IS_OURS = """\
import gc, pdb, sys, threading, types, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))(torch.ones(1))
import jax
def is_ours(value):
    if type(value).__name__ in ("method", "instancemethod", "staticmethod"):
        value = value.__func__
    is_function = type(value) is types.FunctionType
    module = value.__globals__.get("__name__") if is_function else type(value).__module__
    return str(module).startswith("_launch")
for name, module in list(sys.modules.items()):
    if type(module) is types.ModuleType and not name.startswith(("_launch", "sitecustomize")):
        classes = [each for each in vars(module).values() if issubclass(type(each), type)]
        for owner in (module, *classes):
            for attribute, value in list(vars(owner).items()):
                if is_ours(value):
                    print(getattr(value, "__name__", attribute), attribute)
dist.destroy_process_group()
"""


def test_the_manual_lists_all_that_is_replaced_in_a_rank(launch):
    needs("jax")
    run = launch("--", launch.write("t.py", WHAT_IS_OURS), ranks=1)
    replaced = {tuple(line.split()) for line in run.log().splitlines()}
    assert {("wait", "wait"), ("initialize", "initialize"), ("exit", "exit")} <= replaced
    listed = set(re.findall(r"(\w+)`", (ROOT / "docs/inside-a-rank.md").read_text()))
    listed |= {*collectives._COLLECTIVES, *collectives._DIRECT, "batch_isend_irecv"}
    assert not [names for names in replaced if listed.isdisjoint(names)]


# job.observe=false

WHAT_IS_THERE = """\
import faulthandler, os, signal, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
print(sorted(name for name in sys.modules if "launch" in name and "torch" not in name and "__editable__" not in name))
print(sys.excepthook.__module__, type(sys.exit), faulthandler.is_enabled(), len(sys.meta_path))
print(dist.all_reduce.__code__.co_filename, type(vars(dist.Work)["wait"]))
print(sorted(number for number in signal.valid_signals() - {2} if callable(signal.getsignal(number))))
dist.barrier()  # gloo fails a rank that is still connecting when its peer leaves
dist.destroy_process_group()
"""


def test_without_observing_nothing_of_ours_is_in_a_rank(launch):
    launch.write("t.py", WHAT_IS_THERE)
    plain = launch.spawn([sys.executable, "t.py"], env=alone()).wait(0)
    run = launch("job.observe=false", "--", "t.py", ranks=2)
    assert run.log() == without_gloos_greeting(plain.out)
    assert not run.events("ranks_started")[0]["warm"]


def test_without_observing_the_rank_that_fails_is_still_named(launch):
    launch.write("t.py", "import os, time\n1 / (os.environ['RANK'] != '1')\ntime.sleep(600)")
    run = launch("job.observe=false", "--", "t.py", ranks=3, code=1)
    assert run.cause["ranks"] == [1] and "ZeroDivisionError" in run.err


def test_what_needs_observing_says_so_at_once(launch):
    launch.write("t.py", "import torch")
    assert "job.observe" in launch.refuses("job.observe=false", "store=file", "--", "t.py")
    notes = launch.plan("job.observe=false", "timeouts.hang=5", "--", "t.py")["notes"]
    assert any("timeouts.hang" in note and "job.observe" in note for note in notes)
