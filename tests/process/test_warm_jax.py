"""Warm start with the packages that JAX imports for a GPU or a TPU. No test here uses either."""

import importlib.util
import re
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")

# What the cuda, tpu and jax plugins may give each rank its own of.
PER_RANK = """
    CUDA_VISIBLE_DEVICES CLOUD_TPU_TASK_ID TPU_VISIBLE_CHIPS TPU_VISIBLE_DEVICES TPU_PROCESS_PORT
    TPU_PROCESS_ADDRESSES TPU_PROCESS_BOUNDS TPU_WORKER_ID MEGASCALE_PORT MEGASCALE_SLICE_ID
"""
LIBTPU = """
import os

def get_library_path():
    return os.path.join(os.path.dirname(__file__), "libtpu.so")

if not os.environ.get("TPU_LIBRARY_PATH"):
    os.environ["TPU_LIBRARY_PATH"] = get_library_path()
"""
GETENV = r"""
#include <stdio.h>
#include <string.h>
extern char **environ;
char *getenv(const char *name) {
    size_t length = strlen(name);
    dprintf(2, "getenv %s\n", name);
    for (char **entry = environ; *entry; entry++)
        if (!strncmp(*entry, name, length) && (*entry)[length] == '=') return *entry + length + 1;
    return NULL;
}
"""


def install_libtpu(launch, source):
    """A package of our own under that name. Returns the variables with which it is found."""
    launch.write("site-packages/libtpu/__init__.py", source)
    launch.write("site-packages/libtpu/libtpu.so", "")
    launch.write("site-packages/libtpu-1.dist-info/METADATA", "Name: libtpu\nVersion: 1")
    return {"PYTHONPATH": str(launch.folder / "site-packages")}


@pytest.mark.slow
def test_jax_is_preloaded_with_whatever_plugins_are_installed_and_computes(launch, both):
    launch.write("t.py", "import jax\nprint(jax.jit(lambda x: x @ x)(jax.numpy.eye(2)).sum())")
    warm, _ = both("accelerator=cpu", "--", "t.py")
    assert warm.started["preloaded"] == ["import jax"] and warm.log() == "2.0\n"


def test_jax_sets_up_for_a_tpu_without_reading_a_ranks_own_variables(launch, both):
    env = {} if importlib.util.find_spec("libtpu") else install_libtpu(launch, LIBTPU)
    launch.write(
        "t.py",
        """
        import os, jax
        print([item for item in sorted(os.environ.items()) if "TPU" in item[0]])
        print(jax._src.cloud_tpu_init.running_in_cloud_tpu_vm)
        """,
    )
    own = [f"job.env.{name}=${{rank}}" for name in PER_RANK.split()]
    warm, _ = both("accelerator=cpu", *own, "--", "t.py", env=env | {"JAX_FORCE_TPU_INIT": "1"})
    assert "import jax" in warm.started["preloaded"], warm.started["stopped"]
    assert "TPU_LIBRARY_PATH" in warm.log() and warm.log().endswith("True\n")


@pytest.mark.slow
def test_a_libtpu_that_does_more_than_find_its_library_is_left_to_ranks(launch):
    env = install_libtpu(launch, f"import ctypes\n{LIBTPU}")
    words = "accelerator=cpu", "--", launch.write("t.py", "import jax")
    line = "jax is imported by each rank, not once for all, because jax imports libtpu"
    assert line in launch.cli("plan", *words, env=env).out
    assert line in launch(*words, env=env).err


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_importing_jax_reads_no_rank_variable_from_c_and_loads_no_driver(launch):
    """The template's guards see only what is read through `os.environ`."""
    launch.write("getenv.c", GETENV)
    subprocess.run(["cc", "-shared", "-fPIC", "getenv.c", "-o", "getenv.so"], check=True)
    env = {"LD_PRELOAD": str(launch.folder / "getenv.so"), "JAX_PLATFORMS": "cpu"}
    launch.write("t.py", "import jax.numpy\nprint(open('/proc/self/maps').read())")
    run = launch.spawn([sys.executable, "t.py"], env=env).wait(0)
    read = set(re.findall(r"^getenv (.*)", run.err, re.MULTILINE))
    assert "PYTHONPATH" in read
    assert not read & {"RANK", "LOCAL_RANK", "XLA_FLAGS", *PER_RANK.split()}
    assert not re.search(r"/(libcuda\.so|libtpu\.so|xla_cuda_plugin\.so)", run.out)
