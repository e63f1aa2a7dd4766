"""accelerator=rocm, on a fake sysfs."""

import json
from pathlib import Path

import pytest

from launcher.model.plan import Usage
from launcher.model.schema import Config
from launcher.plugins.rocm import Rocm, sysfs
from launcher.plugins.rocm.visibility import CUDA, HIP, ROCR


def write(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"{text}\n")


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch, tmp_path):
    """They are named a to d, and are nodes 8 to 11, after the CPUs."""
    monkeypatch.setattr(sysfs, "SYS", tmp_path / "sys")
    monkeypatch.setattr(sysfs, "DEV", tmp_path / "dev")
    nodes = "sys/class/kfd/kfd/topology/nodes"
    write("dev/kfd")
    for number in range(8):
        write(f"{nodes}/{number}/properties", "simd_count 0\ndrm_render_minor 0")
    for index, name in enumerate("abcd"):
        minor = 128 + index
        properties = f"simd_count 440\ndrm_render_minor {minor}\nunique_id {int(name * 15, 16)}"
        write(f"{nodes}/{8 + index}/properties", properties)
        write(f"dev/dri/renderD{minor}")
        facts = {"product_name": name, "local_cpulist": "0-1,4", "gpu_busy_percent": 25 * index}
        for file, text in facts.items():
            write(f"sys/class/drm/renderD{minor}/device/{file}", text)


def seen(environ):
    return " ".join(each.id + each.name for each in Rocm().discover(Config(), environ).devices)


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, "0a 1b 2c 3d"),
        ({ROCR: "3, 1"}, "0d 1b"),
        ({ROCR: "1,1,2"}, "0b"),
        ({ROCR: "1,9,2"}, "0b"),
        ({ROCR: "gpu-0cc,0"}, "0c 1a"),
        ({ROCR: "GPU-0"}, ""),
        ({ROCR: ""}, ""),
        ({HIP: "3,3,1,-1,0"}, "3d 1b"),
        ({HIP: "GPU-0bbbbbbbbbbbbbbb"}, "1b"),
        ({HIP: "", CUDA: "1"}, ""),
        ({CUDA: "2"}, "2c"),
        ({HIP: "1", CUDA: "2"}, "1b"),
        ({ROCR: "2,3", HIP: "1"}, "1d"),
    ],
)
def test_rocr_filters_first_and_hip_picks_among_the_rest(environ, expected):
    assert seen(environ) == expected


def test_two_variables_that_hide_every_gpu_between_them_are_explained():
    found = Rocm().discover(Config(), {ROCR: "2,3", CUDA: "2,3"})
    assert not found.devices and "the second counts from 0" in found.missing


def test_gpus_that_may_not_be_used_are_not_numbered():
    Path("dev/dri/renderD128").unlink()
    Path("sys/class/kfd/kfd/topology/nodes/10/properties").unlink()
    assert seen({}) == "0b 1d"
    Path("dev/kfd").unlink()
    assert "/dev/kfd" in Rocm().discover(Config(), {}).missing


def test_cpus_usage_and_health_come_from_sysfs(monkeypatch):
    monkeypatch.setenv(ROCR, "2,3")
    devices = Rocm().discover(Config(), {ROCR: "2,3"}).devices
    assert devices[0].cpus == (0, 1, 4)
    assert Rocm().usage(Config(), devices) == {"0": Usage(0.5), "1": Usage(0.75)}
    assert not list(Rocm().check_health(Config(), devices))
    Path("dev/dri/renderD131").unlink()
    assert "1 of its 2 GPUs" in next(Rocm().check_health(Config(), devices)).text


def test_a_job_finds_the_gpus_by_itself_and_gives_each_rank_its_own(launch):
    redirect = (
        "from launcher.plugins.rocm import sysfs as s\ns.SYS, s.DEV = s.Path('sys'), s.Path('dev')"
    )
    launch.write("site/fake_sysfs.py", redirect)
    launch.write("site/fake-1.dist-info/METADATA", "Name: fake\nVersion: 1")
    launch.write("site/fake-1.dist-info/entry_points.txt", "[launch.plugins]\nfake = fake_sysfs")
    script = f"echo $LAUNCH_ACCELERATOR ${ROCR} ${HIP} ${CUDA} $NCCL_SOCKET_IFNAME"
    words = "topology.processes_per_node=auto", "accelerator.visibility=own"
    run = launch(*words, "--", "sh", "-c", script, env={"PYTHONPATH": "site", ROCR: "2,3"})
    assert [run.log(0), run.log(1)] == ["rocm 2,3 0 0 lo\n", "rocm 2,3 1 1 lo\n"]


def test_jax_is_told_which_gpu_is_a_ranks_own(launch):
    words = "accelerator=rocm", "accelerator.count=2", "topology.processes_per_node=2"
    rank = launch.plan(*words, "framework=jax", "--", "true")["ranks"][1]
    assert json.loads(rank["env"]["LAUNCH_JAX"])["arguments"]["local_device_ids"] == [1]
