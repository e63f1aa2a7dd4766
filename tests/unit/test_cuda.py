"""accelerator=cuda, when one GPU misbehaves."""

import json
import re
import sys
from pathlib import Path

import fake_nvml
import pytest

from launcher.model.schema import Config
from launcher.plugins.cuda import Cuda


@pytest.mark.parametrize("question", ["uuid", "name"])
@pytest.mark.parametrize(("error", "left"), [("lost", 3), ("unknown", 4)])
def test_one_gpu_that_does_not_answer_does_not_hide_the_others(monkeypatch, question, error, left):
    monkeypatch.setitem(sys.modules, "pynvml", fake_nvml)
    Path("nvml.json").write_text(json.dumps({question: {"1": error}}))
    found = Cuda().discover(Config(), {})
    assert [device.id for device in found.devices] == [str(number) for number in range(left)]
    assert len(Cuda().discover(Config(), {"CUDA_VISIBLE_DEVICES": "GPU-2"}).devices) == 1
    assert not Cuda().discover(Config(), {"CUDA_VISIBLE_DEVICES": "MIG-absent"}).devices


@pytest.mark.parametrize(
    ("error", "is_hardware"),
    [("ECC_UNCORRECTABLE", True), ("NVLINK_UNCORRECTABLE", True), ("CONTAINED", False)],
)
def test_only_errors_that_no_program_can_cause_are_blamed_on_the_hardware(error, is_hardware):
    assert bool(re.search(Cuda.hardware_errors, f"CUDA_ERROR_{error}")) == is_hardware


@pytest.mark.parametrize(
    ("words", "interface"),
    [([], "lo"), (["topology.nodes=2"], None), (["job.env.NCCL_SOCKET_IFNAME=ib0"], "ib0")],
    ids=["one node", "two nodes", "chosen"],
)
def test_nccl_stays_on_loopback_in_a_job_on_one_node(launch, words, interface):
    plan = launch.plan("accelerator=cuda", "accelerator.count=1", *words, "--", "true")
    assert plan["ranks"][0]["env"].get("NCCL_SOCKET_IFNAME") == interface
