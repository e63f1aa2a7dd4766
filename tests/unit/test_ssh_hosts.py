"""The ssh backend without any host: what it makes of gcloud, of logind and of ssh's complaints."""

import dataclasses
import json
import os
import pwd
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.config.compose import compose
from launcher.config.overrides import Override
from launcher.errors import LaunchError
from launcher.planning.prepare import prepare
from launcher.plugins.ssh import Ssh, gcloud
from launcher.registry import installed

ME = pwd.getpwuid(os.getuid()).pw_name
# In the form in which the Cloud SDK prints it.
DRY_RUN = (
    "/usr/bin/ssh -T -i /home/a b/.ssh/google_compute_engine -o CheckHostIP=no -o HashKnownHosts=no "
    "-o HostKeyAlias=tpu.77-{0}-Ab+/Ef -o IdentitiesOnly=yes -o StrictHostKeyChecking=no "
    "-o UserKnownHostsFile=/home/a/.ssh/google_compute_known_hosts ann_example_com@{1} -- true\n"
)


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    """Puts a shell script first on PATH. Nothing here runs the real gcloud or ssh."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.delenv("XDG_SESSION_ID", raising=False)
    gcloud._addresses.cache_clear()

    def write(name, text):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    for name in ("gcloud", "ssh", "busctl", "loginctl", "systemd-run"):
        write(name, "exit 1")
    return write


@pytest.fixture
def tpu(program):
    def describe(endpoints, printed, **more):
        pairs = [{"ipAddress": a, "accessConfig": {"externalIp": b}} for a, b in endpoints]
        described = {"state": "READY", "networkEndpoints": pairs, **more}
        Path("gcloud.describe").write_text(json.dumps(described))
        Path("gcloud.ssh").write_text("".join(DRY_RUN.format(*each) for each in enumerate(printed)))
        program("gcloud", 'echo "$@" >>calls; cat "gcloud.$4"')

    return describe


def job_with(**keys):
    values = {"backend": "ssh", "backend.max_code_mb": 0}
    values |= {key.replace("__", "."): value for key, value in keys.items()}
    config = compose(installed(), [Override(*each) for each in values.items()], None, ["true"])
    return prepare(config, installed())


def submitted(**keys):
    return Ssh().submit(job_with(**keys), [])


def run_on_this_machine(route, **env):
    """What a host's bash does with the route's script."""
    return subprocess.run(
        ["bash"], input=route.input, text=True, capture_output=True, env=os.environ | env
    )


def test_each_tpu_worker_is_reached_as_gcloud_would_but_with_its_host_key_checked(tpu):
    tpu([("10.0.0.1", "192.0.2.1"), ("10.0.0.2", "192.0.2.2")], ["192.0.2.1", "192.0.2.2"])
    job = submitted(backend__tpu="mine")
    command = job.routes()[1].command
    assert command[command.index("-oStrictHostKeyChecking=yes") :] == [
        "-oStrictHostKeyChecking=yes",
        "-i", "/home/a b/.ssh/google_compute_engine",
        "-oHostKeyAlias=tpu.77-1-Ab+/Ef",
        "-oIdentitiesOnly=yes",
        "-oUserKnownHostsFile=/home/a/.ssh/google_compute_known_hosts",
        "-l", "ann_example_com",
        "192.0.2.2", "exec bash",
    ]  # fmt: skip
    assert Ssh().attach(json.loads(json.dumps(job.handle))).routes()[1].command == command


def test_planning_for_a_tpu_makes_no_dry_run_because_that_can_register_a_key(tpu):
    tpu([("10.0.0.1", "")], ["10.0.0.1"])
    assert "10.0.0.1" in Ssh().describe(job_with(backend__tpu="mine"))
    assert "--dry-run" not in Path("calls").read_text()


def test_a_worker_is_matched_by_either_address_and_keeps_a_user_that_is_named(tpu):
    tpu([("10.0.0.1", "192.0.2.1")], ["192.0.2.1"])
    (route,) = submitted(backend__tpu="mine", backend__hosts=["bob@10.0.0.1"]).routes()
    assert "-oHostKeyAlias=tpu.77-0-Ab+/Ef" in route.command
    assert "ann_example_com" not in route.command


def test_a_tpu_on_two_networks_has_each_worker_once(tpu):
    endpoints = [(f"10.{network}.0.{worker}", "") for worker in (1, 2) for network in (0, 1)]
    tpu(endpoints, ["10.0.0.1", "10.0.0.2"], networkConfigs=[{}, {}])
    routes = submitted(backend__tpu="mine").routes()
    assert [route.name for route in routes] == ["10.0.0.1", "10.0.0.2"]


def test_a_dry_run_that_leaves_out_a_worker_is_refused(tpu):
    tpu([("10.0.0.1", ""), ("10.0.0.2", "")], ["10.0.0.1"])
    with pytest.raises(LaunchError, match=r"no ssh command for 10\.0\.0\.2"):
        submitted(backend__tpu="mine")


@pytest.mark.parametrize(
    ("complaint", "is_lasting"),
    [
        ("No ED25519 host key is known for a.\r\nHost key verification failed.", True),
        ("Host key verification failed.\r\nkex_exchange_identification: Connection closed by remote host\r\nConnection closed by UNKNOWN port 65535", True),
        ("me@a: Permission denied (publickey).", True),
        ("Received disconnect from ::1 port 22:2: Too many authentication failures\r\nDisconnected from ::1 port 22", True),
        ("ssh: Could not resolve hostname a: Name or service not known", True),
        ("sh: 1: exec: bash: not found", True),
        ("ssh: Could not resolve hostname a: Temporary failure in name resolution", False),
        ("kex_exchange_identification: read: Connection reset by peer\r\nConnection reset by ::1 port 22", False),
        ("kex_exchange_identification: Connection closed by remote host\r\nConnection closed by UNKNOWN port 65535", False),
        ("ssh: connect to host a port 22: Connection refused", False),
        ("ssh: connect to host a port 22: Connection timed out", False),
        ("git@b: Permission denied (publickey).\nTimeout, server a not responding.", False),
        ("exit code 255", False),
        ("", False),
    ],
)  # fmt: skip
def test_only_a_complaint_that_would_surely_repeat_is_lasting(complaint, is_lasting):
    job = submitted(backend__hosts=["a"])
    assert job.is_lasting(job.routes()[0], complaint) == is_lasting


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"backend__setup": ["echo no such module", "false"]}, "backend.setup failed"),
        ({"job__python": "/no/such/python"}, "no such program"),
        ({"backend__setup": ["PATH=/nowhere", "command() { false; }", "before=other"]}, "no python3"),
        ({"job__python": "bin/old"}, "older than Python"),
    ],
)  # fmt: skip
def test_a_host_that_cannot_start_the_job_is_a_lasting_failure(program, keys, said):
    pretend = "import sys; sys.version_info = (3, 8); exec(sys.argv.pop(1))"
    program("old", f'shift; exec {sys.executable} -c "{pretend}" "$@"')
    job = submitted(backend__hosts=["a"], backend__folder=os.getcwd(), **keys)
    complaint = run_on_this_machine(job.routes()[0]).stderr.strip()
    assert said in complaint and job.is_lasting(job.routes()[0], complaint)


def test_a_stored_handle_neither_holds_nor_runs_the_setup_lines():
    job = job_with(backend__hosts=["a"], backend__folder=".", backend__setup=["touch hunter2"])
    stored = json.dumps(Ssh().submit(dataclasses.replace(job, resumed=2), []).handle)
    assert "hunter2" not in stored and json.loads(stored)["start"] == 2
    (route,) = Ssh().attach(json.loads(stored)).routes()
    run_on_this_machine(route)
    assert "hunter2" not in route.input and not Path("hunter2").exists()


@pytest.mark.parametrize(
    ("properties", "is_killed"),
    [
        ('b true\nas 0\nas 1 "other"', True),
        (f'b false\nas 1 "{ME}"\nas 1 "other"', True),
        ("b true\nas 0\nas 0", ME != "root"),
        (f'b true\nas 0\nas 2 "other" "{ME}"', False),
        ('b true\nas 1 "other"\nas 1 "third"', False),
        ("b false\nas 0\nas 0", False),
        ("", False),
    ],
)
def test_logind_is_blamed_only_if_it_kills_this_users_processes(
    program, monkeypatch, properties, is_killed
):
    program("busctl", f"echo '{properties}'")
    job = job_with(backend__hosts=["a"], backend__setup=["env >seen", "false"])
    monkeypatch.setenv("XDG_SESSION_ID", "7")
    assert not list(Ssh().cautions(job.config)), "the client's own login is not the job's"
    run_on_this_machine(Ssh().submit(job, []).routes()[0])
    for line in Path("seen").read_text().splitlines():
        if line.startswith("LAUNCH_"):
            monkeypatch.setenv(*line.split("=", 1))
    assert ("enable-linger" in "".join(Ssh().cautions(job.config))) == is_killed


def test_a_job_on_ssh_hosts_is_unknown_because_there_is_no_scheduler_to_ask():
    assert submitted(backend__hosts=["a"]).poll(soon=True).state == "unknown"
