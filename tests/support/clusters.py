"""Real sshd hosts and a real Kubernetes, whose nodes see neither the checkout nor a test's folder."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import BIN, ROOT, SUPPORT, wait_until

RANKS = "--selector=launch/run"
"""Leaves out a job's keeper."""
APART = """
backend:
  patch:
    topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector: {matchExpressions: [{key: launch/run, operator: Exists}]}
    tolerations:
      - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 1}
"""


class Cluster:
    tool, nodes = "", 0

    def __init__(self, folder):
        self.folder = folder

    @classmethod
    @contextlib.contextmanager
    def started(cls):
        if reason := cls.why_not():
            pytest.skip(reason)
        parent = Path(tempfile.mkdtemp(prefix="cluster-", dir="/tmp"))  # sockets need a short path
        tool, folder = SUPPORT / cls.tool, parent / "c"
        env = {"PATH": f"{BIN}:{os.environ['PATH']}", "HOME": os.path.expanduser("~")}
        try:
            up = subprocess.run(
                [tool, "up", folder, str(cls.nodes)],
                cwd=ROOT,
                env=env,
                capture_output=True,
                text=True,
            )
            if up.returncode:
                pytest.skip(f"{cls.tool} cannot start here: {up.stderr[-500:]}")
            try:
                yield cls(folder)
            finally:
                subprocess.run([tool, "down", folder], env=env, check=True)
        finally:
            shutil.rmtree(parent, ignore_errors=True)

    @staticmethod
    def why_not():
        return "needs root" if os.geteuid() else None

    def __call__(self, program, *words):
        command = [self.folder / "bin" / program, *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    @contextlib.contextmanager
    def used_by(self, launch, monkeypatch):
        monkeypatch.setenv("PATH", f"{self.folder}/bin:{os.environ['PATH']}")
        try:
            yield self
            with contextlib.suppress(AssertionError):
                wait_until(lambda: not self.leftovers(), timeout=60)
            assert not (left := self.leftovers()), f"the job has left {left}"
        finally:
            self.clear()

    @contextlib.contextmanager
    def without(self, node):
        self("power-off", node)
        try:
            yield
        finally:
            self("power-on", node)


class SshHosts(Cluster):
    tool, nodes, command = "ssh-cluster", 3, "ssh"
    one = ("backend=ssh", "backend.hosts=node1")
    two = ("backend=ssh", "backend.hosts=[node1,node2]")

    @staticmethod
    def why_not():
        return Cluster.why_not() if os.path.exists("/usr/sbin/sshd") else "needs openssh-server"

    def used_by(self, launch, monkeypatch):
        launch.before = [self.folder / "bin/on-host", "login"]
        return super().used_by(launch, monkeypatch)

    def run_on(self, node, script):
        return self("on-host", node, "sh", "-c", script)

    def command_lines(self, node):
        script = r'for p in /proc/[0-9]*; do tr "\0\n" "  " <$p/cmdline; echo; done 2>/dev/null'
        return self.run_on(node, script).splitlines()

    def leftovers(self):
        lines = [line for node in ("node1", "node2", "node3") for line in self.command_lines(node)]
        return [line for line in lines if "python" in line or "[ -e" in line]

    def clear(self):
        for node in ("node1", "node2", "node3") if self.leftovers() else ():
            self("power-on", node)

    def wait_for_the_end(self):
        agent = re.compile(r"^\S+ \S+/node/__main__.py (?!--relay)")
        wait_until(lambda: not any(map(agent.search, self.leftovers())))

    def touch(self, name):
        for node in ("node1", "node2"):
            self.run_on(node, f"touch /tmp/{name}")


class Kubernetes(Cluster):
    tool, nodes, command = "kube-cluster", 2, "kubectl"
    one = ("backend=kubernetes", "backend.image=localhost/machine:1", "backend.context=user")
    two = (*one, "topology.nodes=2")

    @staticmethod
    def why_not():
        if not os.path.isdir("/sys/fs/cgroup/memory"):
            return "needs cgroup v1"
        has_tools = shutil.which("containerd") and shutil.which("micromamba")
        return (
            Cluster.why_not()
            if has_tools
            else "run `tests/support/kube-cluster up` once, with micromamba"
        )

    def used_by(self, launch, monkeypatch):
        monkeypatch.setenv("KUBECONFIG", f"{self.folder}/etc/kubeconfig")
        return super().used_by(launch, monkeypatch)

    def kubectl(self, *words):
        return self("kubectl", *words)

    def pods(self):
        """The newest of each index."""
        items = json.loads(self.kubectl("get", "pods", "-o", "json"))["items"]
        items.sort(key=lambda pod: pod["metadata"]["creationTimestamp"])
        key = "batch.kubernetes.io/job-completion-index"
        return {
            int(pod["metadata"]["annotations"][key]): pod["metadata"]["name"]
            for pod in items
            if key in pod["metadata"].get("annotations", {})
        }

    def leftovers(self):
        found = self.kubectl("get", "jobs,pods,services,secrets", "-o", "name").split()
        return [name for name in found if name != "service/kubernetes"]

    def clear(self):
        if found := self.leftovers():
            self.kubectl("delete", *found, "--force", "--ignore-not-found")

    def wait_for_the_end(self):
        conditions = "-o=jsonpath={.items[*].status.conditions[*].type}"
        wait_until(
            lambda: (
                {"Complete", "Failed"} & {*self.kubectl("get", "jobs", RANKS, conditions).split()}
            )
        )

    def touch(self, name):
        for pod in self.pods().values():
            self.kubectl("exec", pod, "--", "touch", f"/tmp/{name}")
