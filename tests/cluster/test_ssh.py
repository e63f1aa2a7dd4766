"""backend=ssh, on real sshd hosts. See test_remote.py for what it shares with Kubernetes."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from harness import command_line, wait_until

pytestmark = pytest.mark.xdist_group("hosts")
GCLOUD = """
    #!/bin/sh
    echo "$@" >>gcloud.args
    [ "$4" = ssh ] || exec echo '{"state": "READY", "networkEndpoints": [
        {"ipAddress": "10.79.0.2", "port": 8470, "accessConfig": {}},
        {"ipAddress": "10.79.0.1", "port": 8470, "accessConfig": {}}]}'
    for worker in 0 1; do
        echo /usr/bin/ssh -T -i "$PWD/my key" -o CheckHostIP=no -o HashKnownHosts=no \\
            -o HostKeyAlias=tpu.77-$worker-AbCdEf -o IdentitiesOnly=yes -o StrictHostKeyChecking=no \\
            -o UserKnownHostsFile=$PWD/gcloud_hosts root@10.79.0.$((2 - worker)) -- true
    done
"""


def holding(launch):
    return [
        "--",
        "sh",
        "-c",
        f"echo up $RANK; until [ -e /tmp/{launch.mark} ]; do sleep .05; done; echo done",
    ]


def test_a_hostfile_gives_each_host_its_slots(launch, hosts):
    Path("hostfile").write_bytes(
        b"\xef\xbb\xbf# ours\r\nroot@node2 slots=2\r\n\r\nnode1 slots=1 # old\r\n"
    )
    run = launch(
        "backend=ssh", "backend.hostfile=hostfile", "+recipe=hello", "~topology.processes_per_node"
    )
    assert [rank["host"] for rank in run.report["ranks"]] == ["node2", "node2", "node1"]


def test_each_problem_with_a_host_has_its_own_message(launch, hosts):
    def said(*words):
        return launch("backend=ssh", *words, "--", "true", code=2).cause["summary"]

    both = said("backend.hosts=[node1,nonesuch@node2,login,nowhere]")
    assert (
        "nonesuch@node2: it refused your key" in both
        and "nowhere: the name does not resolve" in both
    )
    assert "login: it cannot be reached (Connection refused)" in both
    unknown = said("backend.hosts=node1", "backend.ssh=ssh -oGlobalKnownHostsFile=/dev/null")
    assert "node1: its host key is not known" in unknown
    assert "there is no program nonesuch" in launch(*hosts.two, "--", "nonesuch", code=2).err


def test_the_plan_is_what_runs_and_no_command_line_has_the_secret(launch, hosts):
    run = launch.start(*hosts.two, *holding(launch)).until("up", 2)
    secret = json.loads(next(run.dir.rglob("job.json")).read_text())["secret"]
    here = [command_line(process) for process in launch.processes()]
    assert secret not in str(
        [here, hosts.command_lines("node1"), (run.dir / "run.json").read_text()]
    )
    planned = launch.plan(*hosts.two, *holding(launch))["request"]
    assert shlex.split(planned.splitlines()[1], comments=True) in here
    hosts.touch(launch.mark)
    run.wait(0)


def test_a_laptop_that_loses_its_network_catches_up(launch, hosts):
    run = launch.start(*hosts.two, *holding(launch)).until("up", 2)
    hosts.run_on("login", "ip address flush dev eth0")
    try:
        for node in ("node1", "node2"):  # which share a line if they are missed at one moment
            wait_until(lambda node=node: re.search(f"cannot reach.*{node}", run.err))
        hosts.touch(launch.mark)
        hosts.wait_for_the_end()
    finally:
        hosts.run_on("login", "ip address add 10.79.0.254/24 dev eth0")
    assert run.wait(0).out.count("done") == 2


def test_a_tpu_pod_is_rehearsed_on_the_workers_that_gcloud_names(launch, hosts, monkeypatch):
    launch.write("bin/gcloud", GCLOUD)
    monkeypatch.setenv("PATH", str(launch.folder / "bin"), prepend=":")
    shutil.copy(hosts.folder / "etc/user", "my key")
    words = ["+recipe=tpu_pod", "backend.tpu=mine", "backend.zone=z", "accelerator=cpu"]
    words.append("backend.ssh=ssh -F /dev/null")  # which leaves it no key and no known host
    summary = launch(*words, code=2).cause["summary"]
    assert "host key is not known" in summary and "--worker=all" in summary
    assert not Path("gcloud_hosts").exists()
    host_key = (hosts.folder / "etc/host.pub").read_text()
    Path("gcloud_hosts").write_text(f"tpu.77-0-abcdef {host_key}tpu.77-1-abcdef {host_key}")
    run = launch(*words)
    assert (
        "process 1 has 4 of 8 devices" in run.out
        and "--zone=z mine" in Path("gcloud.args").read_text()
    )
    assert [rank["host"] for rank in run.report["ranks"]] == ["node2", "node1"]


def test_a_spare_replaces_a_host_that_fails_its_check(launch, hosts):
    check = "restart.check='test $(hostname) != node1'"
    run = launch(*hosts.two, "topology.nodes=1", check, "--", "hostname")
    assert run.log() == "node2\n"
    assert [each["host"] for each in run.report["excluded"]] == ["node1"]


def test_a_later_command_neither_finds_nor_runs_the_setup_lines(launch, hosts):
    setup = f"backend.setup=['echo hunter2 >>/tmp/{launch.mark}.setup']"
    run = launch(*hosts.one, setup, "backend.detach=true", *holding(launch))
    assert "hunter2" not in json.dumps(json.loads((run.dir / "run.json").read_text())["handle"])
    hosts.touch(launch.mark)
    wait_until(lambda: "succeeded" in launch.cli("status", run.dir).out)
    assert hosts.run_on("node1", f"cat /tmp/{launch.mark}.setup") == "hunter2\n"


def test_a_host_whose_logind_would_kill_the_job_is_reported_until_the_user_lingers(launch, hosts):
    """The hosts have no systemd, so each login is given stand-ins for its commands."""
    folder = f"/tmp/{launch.mark}.bin"
    programs = {
        "busctl": 'printf "b true\\nas 0\\nas 1 nobody\\n"',
        "loginctl": f"cat {folder}/linger",
        "systemd-run": 'shift 3; SCOPE=own exec "$@"',
    }
    for name, text in programs.items():
        path, script = f"{folder}/{name}", shlex.quote(f"#!/bin/sh\n{text}\n")
        hosts.run_on("node1", f"mkdir -p {folder}; printf %s {script} >{path}; chmod +x {path}")
    login = f"export XDG_SESSION_ID=7 PATH={folder}:$PATH;"
    launch.write("ssh", f"""#!/bin/bash\nexec ssh "${{@:1:$#-1}}" '{login}' "${{@: -1}}"\n""")
    words = [*hosts.one, "backend.ssh=./ssh", "--", "sh", "-c", "echo ${SCOPE:-login} $run_dir"]
    run = launch(*words)
    assert run.log() == "login\n" and "loginctl enable-linger" in run.err
    hosts.run_on("node1", f"echo Linger=yes >{folder}/linger")
    run = launch(*words)
    assert run.log() == "own\n" and "logind" not in run.err


def test_rotated_logs_are_mirrored(launch, hosts):
    run = launch(*hosts.one, "logs.max_size=10kB", "--", "seq", "99999")
    assert run.out.endswith("99999\n")
    assert sum(path.stat().st_size for path in run.dir.glob("attempt_0/0/stdout*")) <= 10_000
