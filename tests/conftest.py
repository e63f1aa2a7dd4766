import os
import secrets
import shutil
import subprocess

import pytest
from harness import Launcher, Network, wait_until
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for name in list(os.environ):
        if name.startswith(("PET_", "SLURM_", "OMP_", "PYTHON_EXEC", "CUDA_VISIBLE")):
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
def network():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("this machine does not allow network namespaces")
    hosts = Network(3)
    yield hosts
    hosts.close()
