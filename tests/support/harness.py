"""Run the real `launch` command, and look at what it leaves."""

import contextlib
import itertools
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import textwrap
import time
from importlib import metadata
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
LAUNCH = str(BIN / "launch")
SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parent.parent
LIBRARY = "lib/site-packages"
"""What a test writes here counts as installed."""
TORCH_RELEASE = tuple(map(int, metadata.version("torch").split(".")[:2]))


def command_line(process):
    """Empty if it has ended meanwhile."""
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def wait_until(condition, what="a condition", timeout=90):
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def _our_ports():
    """Below the range that the kernel hands out, and apart from those of pytest's other workers."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = list(range(10000 + worker, 15000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))
    secrets.SystemRandom().shuffle(ports)
    return itertools.cycle(ports)


_PORTS = _our_ports()


def free_port():
    """No other job is given it meanwhile."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.socket() as sock:
            sock.bind(("127.0.0.1", port))
            return port


def line_of(script, marker):
    return next(
        n for n, line in enumerate(Path(script).read_text().split("\n"), 1) if marker in line
    )


def without_gloos_greeting(text):
    """torch 2.8 and 2.9 print one."""
    return re.sub(r"\[Gloo\] Rank \d+ is connected to .*\n", "", text)


class Run:
    """A `launch` process. Its console goes to files."""

    def __init__(self, command, folder, run_dir, env, **options):
        self.dir = folder / run_dir if run_dir else None
        self.files = [folder / f".console-{secrets.token_hex(4)}" for _ in range(2)]
        with self.files[0].open("wb") as out, self.files[1].open("wb") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | options
            self.process = subprocess.Popen(command, cwd=folder, env=os.environ | env, **options)

    def wait(self, code=None):
        self.code = self.process.wait(200)
        assert not re.search(r'(?m)^  File ".*/launcher/(agent|coordinator|cli)/', self.err), (
            self.err
        )
        assert code is None or self.code == code, (
            f"exit {self.code}\n{self.out[-3000:]}\n{self.err[-6000:]}"
        )
        return self

    def send(self, number):
        self.process.send_signal(number)

    def until(self, text, count=1):
        def seen():
            over = self.process.poll() is not None
            found = (self.out + self.err).count(text) >= count
            assert found or not over, f"it ended without {text!r}:\n{self.out}\n{self.err}"
            return found

        wait_until(seen, repr(text))
        return self

    @property
    def out(self):
        return self.files[0].read_bytes().decode(errors="replace")

    @property
    def err(self):
        return self.files[1].read_bytes().decode(errors="replace")

    @property
    def report(self):
        return json.loads((self.dir / "report.json").read_text())

    @property
    def outcome(self):
        """The report, without what goes by each node's own clock."""
        return self.report | {"time": None}

    @property
    def cause(self):
        return self.report["cause"]

    @property
    def blame(self):
        return self.cause["kind"], self.cause["ranks"]

    def log(self, rank=0, name="stdout.log", attempt=0):
        path = self.dir / f"attempt_{attempt}" / str(rank) / name
        text = path.read_text(errors="replace") if path.exists() else ""
        return without_gloos_greeting(text)

    def events(self, kind):
        path = self.dir / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def pids(self, attempt=0):
        def found():
            started = [e for e in self.events("ranks_started") if e["attempt"] == attempt]
            return {int(rank): pid for event in started for rank, pid in event["pids"].items()}

        return wait_until(found, "the ranks to start")

    def agent(self):
        def found():
            children = psutil.Process(self.process.pid).children()
            return [child for child in children if "--agent" in command_line(child)]

        return wait_until(found, "the agent")[0]


class Launcher:
    command = LAUNCH

    def __init__(self, folder, mark):
        self.folder, self.mark, self.runs = folder, mark, []
        self.before = []
        """Words that go before every command."""

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        if path.read_text().startswith("#!"):
            path.chmod(0o755)
        return name

    def fake_gpus(self, **state):
        """Returns the variables with which `launch` finds them. See fake_nvml.py."""
        self.write("nvml/pynvml.py", (ROOT / "tests/support/fake_nvml.py").read_text())
        self.write("nvml.json", json.dumps(state))
        return {"PYTHONPATH": str(self.folder / "nvml")}

    def fake_npus(self):
        """Returns the variables with which `launch` finds four."""
        rows = "".join(f"  {n}  0  {n}  Ascend 910B3\n  {n}  1  -  Mcu\n" for n in range(4))
        head = "  NPU ID  Chip ID  Chip Logic ID  Chip Name"
        self.write("bin/npu-smi", f"#!/bin/sh\ncat <<E\n{head}\n{rows}E\n")
        return {"PATH": f"{self.folder}/bin:{os.environ['PATH']}"}

    def spawn(self, command, run_dir=None, env=None, **options):
        words = [*map(str, (*self.before, *command))]
        self.runs.append(Run(words, self.folder, run_dir, env or {}, **options))
        return self.runs[-1]

    def cli(self, *words, code=0, **options):
        """Exactly these words, to the end."""
        return self.spawn([LAUNCH, *words], **options).wait(code)

    def start(self, *words, ranks=None, before=(), run_dir=None, **options):
        run_dir = run_dir or f"run{len(self.runs)}"
        sized = [f"topology.processes_per_node={ranks}"] if ranks else []
        return self.spawn(
            [*before, LAUNCH, f"run.dir={run_dir}", *sized, *words], run_dir, **options
        )

    def __call__(self, *words, code=0, **options):
        return self.start(*words, **options).wait(code)

    def plan(self, *words, **options):
        return json.loads(self.cli("plan", "--json", *words, **options).out)

    def refuses(self, *words, **options):
        """Returns the one message."""
        before = set(self.folder.rglob("run.json"))
        run = self.cli(*words, code=2, **options)
        assert "Traceback" not in run.err and run.err.count("launch:") == 1, run.err
        assert set(self.folder.rglob("run.json")) == before
        return run.err

    def processes(self):
        """All that descend from this test's commands, wherever they have been moved to."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get("TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def clean_up(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for run in self.runs:
            run.process.wait()


class Network:
    """Hosts h1, h2, ... on a bridge of their own, at 10.88.0.N and fd88::N. No name resolves."""

    def __init__(self, count):
        self.prefix = f"launch-{secrets.token_hex(3)}-"
        self.names = ["hub", *(f"h{number}" for number in range(1, count + 1))]
        for name in self.names:
            subprocess.run(["ip", "netns", "add", self.prefix + name], check=True)
        self.ip("hub", "link add br0 type bridge", "link set br0 up")
        for number in range(1, count + 1):
            host = f"h{number}"
            self.ip(
                "hub",
                f"link add {host} type veth peer name eth0 netns {self.prefix}{host}",
                f"link set {host} master br0 up",
            )
            self.ip(
                host,
                "link set lo up",
                "link set eth0 up",
                f"address add 10.88.0.{number}/24 dev eth0",
                f"address add fd88::{number}/64 dev eth0 nodad",
            )

    def ip(self, host, *commands):
        command = ["ip", "-n", self.prefix + host, "-batch", "-"]
        subprocess.run(command, input="\n".join(commands) + "\n", text=True, check=True)

    def on(self, number, hosts=""):
        """A command prefix. `hosts` adds lines to that host's /etc/hosts."""
        script = (
            'hostname "$0"; d=$(mktemp -d -p .); printf "127.0.0.1 localhost\\n%s\\n" "$1" >$d/h; '
            'echo "hosts: files" >$d/n; mount --bind $d/h /etc/hosts; '
            'mount --bind $d/n /etc/nsswitch.conf; shift; exec "$@"'
        )
        name = f"h{number}"
        return [
            "ip",
            "netns",
            "exec",
            self.prefix + name,
            "unshare",
            "--uts",
            "sh",
            "-ec",
            script,
            name,
            hosts,
        ]

    def close(self):
        for name in self.names:
            subprocess.run(["ip", "netns", "delete", self.prefix + name], check=False)
