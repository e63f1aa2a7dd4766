import csv
import json
import os
import sys
from pathlib import Path

import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

import launcher
from launcher.config.sources import recipes
from launcher.embedded import configure
from launcher.model.plan import Device, Layout, Node
from launcher.planning.plan import build_plan
from launcher.registry import installed

BOUNDS = list(csv.DictReader((ROOT / "tests/data/tpu_bounds.csv").read_text().splitlines()))


def plan(words, command="train.py"):
    return launcher.plan([command], overrides=words.split())


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=5),
    st.integers(1, 3),
    st.sampled_from(["cuda", "npu"]),
)
def test_every_rank_comes_once_and_shares_no_device(counts, each, accelerator):
    job = configure(["true"], [f"topology.devices_per_process={each}"])
    devices = tuple(Device(str(index)) for index in range(18))
    nodes = tuple(
        Node(f"id{n}", f"h{n}", accelerator, count, devices, ports={"npu": (1,)})
        for n, count in enumerate(counts)
    )
    layout = Layout("run", 0, nodes, "h0", 1)
    whole = build_plan(job, layout, installed(), {})
    assert [int(rank.env["RANK"]) for rank in whole.ranks] == list(range(sum(counts)))
    used = [(rank.node, device) for rank in whole.ranks for device in rank.devices]
    assert len(set(used)) == len(used) == sum(counts) * each
    parts = [build_plan(job, layout, installed(), {}, node).ranks for node in range(len(counts))]
    assert sum(parts, ()) == whole.ranks


@pytest.mark.parametrize("recipe", recipes(installed()))
def test_every_recipe_plans(recipe):
    sizes = {
        "tpu_1chip": 1,
        "jax_cpu": 2,
        "elastic": 2,
        "reward_server": 3,
        "cuda_8gpu": 8,
        "tpu_8chip": 8,
        "npu_8card": 8,
        "slurm_2node_8gpu": 16,
    }
    hosts = ["backend.hosts=w[0-3]", "accelerator.count=4"] if recipe == "tpu_pod" else []
    found = launcher.plan(recipe=recipe, overrides=["accelerator.count=8", *hosts])
    assert found.world_size == sizes.get(recipe, 4)
    assert os.path.isfile(found.ranks[0].command[2])


def test_the_plan_is_what_runs(launch):
    launch.write("env.py", "import json, os; print(json.dumps(dict(os.environ)))")
    run = launch("job.env.A=r${rank}", "job.env.HOME=null", "--", "env.py", ranks=2)
    stored = json.loads((run.dir / "attempt_0/plan.json").read_text())
    shown = launch.plan("topology.processes_per_node=2", "job.env.A=r${rank}", "--", "env.py")
    for rank, preview in zip(stored["ranks"], shown["ranks"], strict=True):
        seen = json.loads(run.log(rank["rank"]))
        assert rank["env"].items() <= seen.items() and "HOME" not in seen
        assert rank["env"].keys() == preview["env"].keys() and rank["command"] == preview["command"]
    table = launch.cli("plan", "+recipe=cpu_ddp").out
    assert "4 ranks on 1 node" in table and sys.executable in table and "LOCAL_RANK=3" in table


def test_without_the_hardware_a_recipe_says_what_to_type(launch):
    message = launch.refuses("+recipe=tpu_4chip")
    assert "4 TPU chips are needed" in message and "has 0" in message
    see, rehearse = (line.split(": ", 1)[1].split()[1:] for line in message.splitlines()[1:])
    assert "TPU_PROCESS_BOUNDS=2,2,1" in launch.cli(*see).out
    assert "process 3 has 1 of 4 devices" in launch.cli(*rehearse).out


def test_too_few_devices():
    asked = "accelerator=cuda accelerator.count=3 topology.processes_per_node=4"
    with pytest.raises(launcher.LaunchError, match=r"4 GPUs are needed .* has 3"):
        plan(asked)
    shrunk = plan(f"{asked} accelerator.shortage=shrink")
    assert shrunk.world_size == 3 and "starting 3 processes" in shrunk.notes[0]
    assert [rank.devices for rank in plan(f"{asked} accelerator.shortage=share").ranks] == [
        (0,),
        (1,),
        (2,),
        (0,),
    ]


@pytest.mark.parametrize(
    ("env", "words", "devices", "visible"),
    [
        ({}, "", [[0], [1], [2], [3]], [None] * 4),
        (
            {},
            "topology.devices_per_process=2 accelerator.visibility=own",
            [[0, 1], [2, 3]],
            ["0,1", "2,3"],
        ),
        (
            {"CUDA_VISIBLE_DEVICES": "3,1,-1,2"},
            "accelerator.visibility=own",
            [[3], [1]],
            ["3", "1"],
        ),
        ({"CUDA_VISIBLE_DEVICES": "GPU-2a,GPU-0abc"}, "", [["GPU-2a"], ["GPU-0abc"]], [None] * 2),
        ({"CUDA_VISIBLE_DEVICES": "1", "MIG": "1"}, "", [["MIG-0"], ["MIG-1"]], ["MIG-0", "MIG-1"]),
    ],
)
def test_cuda_devices(launch, env, words, devices, visible):
    launch.fake_gpus()
    found = launch.plan(
        "topology.processes_per_node=auto",
        *words.split(),
        "--",
        "t.py",
        env=env | {"PYTHONPATH": "nvml"},
    )
    assert (
        found["accelerator"] == "cuda" and [rank["devices"] for rank in found["ranks"]] == devices
    )
    assert [rank["env"].get("CUDA_VISIBLE_DEVICES") for rank in found["ranks"]] == visible


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs CPUs 0 and 1")
@pytest.mark.parametrize("warm", ["true", "false"])
def test_ranks_are_bound_near_their_gpu(launch, warm):
    launch.fake_gpus()
    launch.write(
        "t.py",
        "import os; print(os.sched_getaffinity(0), os.environ['TORCH_NCCL_ASYNC_ERROR_HANDLING'])",
    )
    words = ["accelerator.bind_cpus=true", "accelerator.nccl_errors=exit", f"job.warm_start={warm}"]
    run = launch(*words, "--", "t.py", ranks=2, env={"PYTHONPATH": "nvml"})
    assert [run.log(0), run.log(1)] == ["{0} 3\n", "{1} 3\n"]


def test_one_recorder_config_serves_nccl_and_hccl():
    words = "accelerator.count=1 flight_recorder.size=99 flight_recorder.pipe=true flight_recorder.timing=true flight_recorder.heartbeat=2m"
    for accelerator, library in (("cuda", "NCCL"), ("npu", "HCCL")):
        env = plan(f"accelerator={accelerator} {words}").ranks[0].env
        assert (
            env["TORCH_FR_BUFFER_SIZE"] == "99"
            and env[f"TORCH_{library}_HEARTBEAT_TIMEOUT_SEC"] == "120"
        )
        assert {
            env[f"TORCH_{library}_{name}"]
            for name in ("DUMP_ON_TIMEOUT", "ENABLE_TIMING", "ENABLE_MONITORING")
        } == {"1"}
        assert "/attempt_0/dumps/" in env[f"TORCH_{library}_DEBUG_INFO_PIPE_FILE"]
    assert env["TORCH_HCCL_TRACE_BUFFER_SIZE"] == "99"


def test_an_untested_torch_is_offered_our_store():
    assert plan("framework.version=2.4.1").store == plan("framework.version=9.0").store == "tcp"


def test_an_old_torch_gets_the_recorders_old_variables():
    old, new = (plan(f"framework.version={version}") for version in ("2.5.1", "2.14.1"))
    assert old.store == new.store == "tcp"
    assert old.ranks[0].env["TORCH_NCCL_TRACE_BUFFER_SIZE"] == "2000"
    assert "TORCH_NCCL_TRACE_BUFFER_SIZE" not in new.ranks[0].env


@pytest.mark.parametrize("generation", sorted({row["generation"] for row in BOUNDS}))
def test_tpu_bounds(generation):
    for row in (row for row in BOUNDS if row["generation"] == generation):
        words = (
            f"accelerator=tpu accelerator.generation={generation} accelerator.count={row['chips']} "
            f"topology.processes_per_node=auto topology.devices_per_process={row['chips_per_process']}"
        )
        if row["process_bounds"] == "invalid":
            with pytest.raises(launcher.LaunchError, match="8 x 1, 2 x 4, 1 x 8"):
                plan(words)
            continue
        ranks = plan(words).ranks
        for rank in ranks:
            env = rank.env
            assert env["TPU_PROCESS_BOUNDS"] == row["process_bounds"]
            assert env["TPU_CHIPS_PER_PROCESS_BOUNDS"] == row["chips_per_process_bounds"]
            assert (
                env["TPU_PROCESS_ADDRESSES"].split(",")[rank.rank]
                == f"localhost:{env['TPU_PROCESS_PORT']}"
            )
            assert (env["CLOUD_TPU_TASK_ID"], env["ALLOW_MULTIPLE_LIBTPU_LOAD"]) == (
                str(rank.rank),
                "1",
            )
        chips = ",".join(rank.env["TPU_VISIBLE_CHIPS"] for rank in ranks)
        assert chips == ",".join(map(str, range(int(row["chips"]))))


def test_a_multi_host_slice_keeps_its_topology(monkeypatch):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "w0,w1")
    monkeypatch.setenv("TPU_WORKER_ID", "1")
    words = "accelerator=tpu accelerator.count=4 accelerator.generation=v4"
    assert not [
        name
        for name in plan(f"{words} topology.devices_per_process=4").ranks[0].env
        if "BOUNDS" in name
    ]
    with pytest.raises(launcher.LaunchError, match="multi-host"):
        plan(f"{words} topology.processes_per_node=4")
    env = plan(f"{words} topology.processes_per_node=4 accelerator.host_bounds=1,1,2").ranks[2].env
    assert (env["TPU_PROCESS_BOUNDS"], env["CLOUD_TPU_TASK_ID"]) == ("2,2,2", "6")
    assert env["TPU_PROCESS_ADDRESSES"].split(",")[6] == f"w1:{env['TPU_PROCESS_PORT']}"


def test_megascale_on_one_host_and_on_cpus():
    ranks = plan(
        "accelerator=cpu framework=jax framework.cpu_collectives=megascale topology.processes_per_node=2"
    ).ranks
    assert len({rank.env["MEGASCALE_PORT"] for rank in ranks}) == 2
    assert ranks[1].env["MEGASCALE_COORDINATOR_ADDRESS"].endswith(ranks[0].env["MEGASCALE_PORT"])
    assert ranks[1].env["JAX_CPU_COLLECTIVES_IMPLEMENTATION"] == "megascale"


@pytest.mark.parametrize(("generation", "is_noted"), [("v4", True), ("v5e", True), ("v6e", False)])
def test_several_processes_on_a_tpu_that_jax_does_not_test(generation, is_noted):
    words = f"accelerator=tpu accelerator.count=4 accelerator.generation={generation}"
    assert (
        "JAX does not test" in str(plan(f"{words} topology.processes_per_node=4").notes)
    ) == is_noted


def test_gpus_that_cannot_be_opened_leave_no_gap_in_the_numbers(launch):
    env = launch.fake_gpus(lost={"0": True, "1": True}) | {"CUDA_VISIBLE_DEVICES": "0,1"}
    found = launch.plan("topology.processes_per_node=auto", "--", "t.py", env=env)
    assert [rank["devices"] for rank in found["ranks"]] == [[0], [1]]


def test_multi_slice():
    ranks = plan(
        "accelerator=tpu accelerator.count=4 topology.processes_per_node=4 topology.nodes=2 accelerator.slices=2"
    ).ranks
    assert {rank.env["MEGASCALE_COORDINATOR_ADDRESS"] for rank in ranks} == {
        f"node0:{ranks[0].env['MEGASCALE_PORT']}"
    }
    assert (
        len({(rank.env["MEGASCALE_SLICE_ID"], rank.env["MEGASCALE_PORT"]) for rank in ranks}) == 8
    )


def test_tpu_discovery_and_a_chip_that_is_held(launch, tmp_path, monkeypatch):
    from launcher.plugins import tpu

    for slot, (vendor, device) in enumerate(
        [("0x8086", "0x005e"), ("0x1ae0", "0x0042"), *[("0x1ae0", "0x005e")] * 4]
    ):
        launch.write(f"pci/0000:00:0{slot}.0/vendor", f"{vendor}\n")
        launch.write(f"pci/0000:00:0{slot}.0/device", f"{device}\n")
    monkeypatch.setattr(tpu, "PCI", tmp_path / "pci")
    monkeypatch.setattr(tpu, "DEV", tmp_path)
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "2,3")
    found = plan("topology.processes_per_node=auto")
    assert found.accelerator == "tpu" and [rank.devices for rank in found.ranks] == [(2,), (3,)]
    inventory = tpu.Tpu().discover(configure(["true"]).config, {})
    assert inventory.facts["generation"] == "v4"
    with (
        open("accel1", "w"),
        pytest.raises(launcher.LaunchError, match=f"chip 1 is held by process {os.getpid()}"),
    ):
        tpu.Tpu().check_free(inventory.devices)


def test_npu_jobs_get_their_cards_and_their_own_ports(launch):
    env = launch.fake_npus() | {"ASCEND_RT_VISIBLE_DEVICES": "1,3"}
    show = "echo $ASCEND_RT_VISIBLE_DEVICES $HCCL_EXEC_TIMEOUT $HCCL_IF_BASE_PORT; until [ -e go ]; do sleep .05; done"
    words = ["accelerator.visibility=own", "timeouts.barrier=5m", "--", "sh", "-c", show]
    runs = [launch.start(*words, ranks="auto", env=env).until(" 270 ", 2) for _ in range(2)]
    Path("go").touch()
    seen = [run.wait(0).log(1).split() for run in runs]
    assert seen[0][:2] == ["3", "270"] and abs(int(seen[0][2]) - int(seen[1][2])) >= 32


def test_hccl_aborts_soon_and_keeps_the_users_error_handling():
    env = plan("accelerator=npu accelerator.count=1").ranks[0].env
    assert env["TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC"] == "60"
    assert env["TORCH_HCCL_ASYNC_ERROR_HANDLING"] == env["HCCL_ASYNC_ERROR_HANDLING"] == "1"
    own = plan("accelerator=npu accelerator.count=1 job.env.HCCL_ASYNC_ERROR_HANDLING=0")
    assert "TORCH_HCCL_ASYNC_ERROR_HANDLING" not in own.ranks[0].env


def test_nccl_gets_what_it_needs_to_read_its_pipe():
    words = (
        "flight_recorder.pipe=true flight_recorder.dump_on_timeout=false framework.version=2.9.1"
    )
    env = plan(f"accelerator=cuda accelerator.count=1 {words}").ranks[0].env
    assert (env["TORCH_NCCL_TRACE_BUFFER_SIZE"], env["TORCH_NCCL_DUMP_ON_TIMEOUT"]) == ("2000", "1")
