import http.server
import json
import os
import secrets
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from clusters import Kubernetes, SshHosts
from harness import LIBRARY, Launcher, Network, free_port, wait_until
from hosts_here import HostsHere
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SIZE = "echo size $WORLD_SIZE; until [ -e go ]; do sleep .05; done"
_AFFECT_A_JOB = (
    "PET_", "SLURM_", "OMP_", "PYTHON_EXEC", "CUDA_VISIBLE", "VIRTUAL_ENV", "CONDA_", "LAUNCH_DEBUG",
    "HIP_VISIBLE", "ROCR_VISIBLE", "OMPI_COMM_WORLD_", "MPI_LOCAL", "PALS_", "FLUX_TASK_",
)  # fmt: skip


def pytest_configure():
    # Under `nohup`, every process that a test starts would ignore HUP too. A handler that does
    # nothing protects pytest just as well, and is not inherited.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        quick = item.get_closest_marker("quick_cases")
        if quick and item.callspec.id not in quick.args:
            item.add_marker(pytest.mark.slow)
        # Of a test that starts processes, `./dev test` runs one case, and CI the others too.
        if item.path.parent.name == "process" and not item.get_closest_marker("slow"):
            if (item.path, item.originalname) in seen:
                item.add_marker(pytest.mark.thorough)
            seen.add((item.path, item.originalname))


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    for name in list(os.environ):
        if name.startswith(_AFFECT_A_JOB):
            monkeypatch.delenv(name)


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """The installed command, in an empty folder. The test fails if any process outlives it."""
    mark = secrets.token_hex(8)
    monkeypatch.setenv("TEST_MARK", mark)
    launcher = Launcher(tmp_path, mark)
    yield launcher
    try:
        wait_until(lambda: not launcher.processes(), "every process to end", timeout=20)
    finally:
        launcher.clean_up()


@pytest.fixture
def here(launch, tmp_path_factory):
    return HostsHere(launch, tmp_path_factory.mktemp("hosts"))


@pytest.fixture
def both(launch):
    """Run a job warm and cold. Unless `same` is false, their logs must be equal."""

    def run(*words, code=0, ranks=2, env=None, same=True):
        env = {"PYTHONPATH": str(launch.folder / LIBRARY)} | (env or {})
        warm, cold = (
            launch(f"job.warm_start={how}", "run.id=same", *words, ranks=ranks, env=env, code=code)
            for how in ("true", "false")
        )
        warm.started = warm.events("ranks_started")[0]
        assert warm.started["warm"] and not cold.events("ranks_started")[0]["warm"]
        for rank in range(ranks if same else 0):
            for name in ("stdout.log", "stderr.log"):
                logs = [run.log(rank, name).replace(str(run.dir), "") for run in (warm, cold)]
                assert logs[0] == logs[1]
        return warm, cold

    return run


@pytest.fixture
def node(launch):
    """Starts a node on loopback. By default its rank prints the world's size, and waits for `go`."""
    port = free_port()

    def start(nodes, *words, script=SIZE, endpoint=f"127.0.0.1:{port}", **options):
        words = f"topology.nodes={nodes}", f"store.endpoint={endpoint}", *words
        return launch.start(*words, "--", "sh", "-c", script, **options)

    start.port = port
    return start


@pytest.fixture
def webhook():
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/T0K3N", posts
        server.shutdown()


@pytest.fixture
def network():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("this machine does not allow network namespaces")
    hosts = Network(3)
    yield hosts
    hosts.close()


@pytest.fixture(scope="session")
def _ssh_hosts():
    with SshHosts.started() as cluster:
        yield cluster


@pytest.fixture
def hosts(_ssh_hosts, launch, monkeypatch):
    with _ssh_hosts.used_by(launch, monkeypatch) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def _kubernetes():
    with Kubernetes.started() as cluster:
        yield cluster


@pytest.fixture
def kube(_kubernetes, launch, monkeypatch):
    with _kubernetes.used_by(launch, monkeypatch) as cluster:
        yield cluster


@pytest.fixture
def memory_limit(launch):
    """Words that go before a command, to give it 300 MB."""
    lines = Path("/proc/self/cgroup").read_text().split()
    own = [line.split(":")[2] for line in lines if ":memory:" in line]
    cgroup = Path(f"/sys/fs/cgroup/memory{own[0] if own else '/absent'}", f"launch-{launch.mark}")
    try:
        cgroup.mkdir()
    except OSError:
        pytest.skip("needs a v1 memory cgroup that can be written")
    (cgroup / "memory.limit_in_bytes").write_text("300M")
    yield ["sh", "-c", f'echo $$ >{cgroup}/cgroup.procs; exec "$@"', "-"]
    wait_until(lambda: not (cgroup / "cgroup.procs").read_text())
    cgroup.rmdir()
