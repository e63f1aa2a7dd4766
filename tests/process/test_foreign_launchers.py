"""Ranks get what Accelerate and DeepSpeed give them. The slow tests run those programs."""

import argparse
import importlib.util
import json
import os
import re
import shlex
from pathlib import Path

import pytest
from harness import BIN, free_port
from hosts_here import HostsHere

from launcher.cli import arguments
from launcher.cli.foreign import known
from launcher.errors import LaunchError

SHOW = """
import json, os, sys
with open(os.environ["OUT"] + os.environ.get("RANK", "-alone"), "w") as file:
    json.dump({"env": dict(os.environ), "argv": sys.argv[1:]}, file)
"""
COMPARED = re.compile(
    r"(ACCELERATE|FSDP|PARALLELISM|KMP|CROSS)_.*|RANK|LOCAL_RANK|WORLD_SIZE|LOCAL_SIZE"
)
FILES = {
    "gpus": """
        compute_environment: LOCAL_MACHINE
        debug: true
        distributed_type: MULTI_GPU
        downcast_bf16: 'no'
        enable_cpu_affinity: true
        gpu_ids: all
        machine_rank: 0
        main_training_function: main
        mixed_precision: bf16
        num_machines: 1
        num_processes: 2
        rdzv_backend: c10d
        same_network: true
        tpu_env: []
        use_cpu: false
        dynamo_config: {dynamo_backend: INDUCTOR, mode: max-autotune, dynamo_use_dynamic: false}
    """,
    "fsdp": """
        distributed_type: FSDP
        num_processes: 2
        fp16: true
        dynamo_backend: EAGER
        fsdp_config:
          fsdp_version: 2
          offload_params: yes
          fsdp_min_num_params: 1_000
          fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
          fsdp_transformer_layer_cls_to_wrap: A,B
          fsdp_backward_prefetch_policy: BACKWARD_PRE
          fsdp_state_dict_type: SHARDED_STATE_DICT
          fsdp_ignored_modules: ${x}.*
          fsdp_use_orig_params: null
        parallelism_config: {parallelism_config_cp_size: 2, parallelism_config_sp_size: 2}
    """,
    "zero": """
        distributed_type: DEEPSPEED
        num_processes: 2
        mixed_precision: 'no'
        deepspeed_config:
          zero_stage: 3
          gradient_clipping: 1.0
          gradient_accumulation_steps: auto
          offload_optimizer_device: none
          offload_param_device: cpu
          zero3_init_flag: true
          zero3_save_16bit_model: false
          deepspeed_config_file: Zero.json
          deepspeed_moe_layer_cls_names: Moe
          deepspeed_multinode_launcher: standard
    """,
    "alone": '{"distributed_type": "NO", "use_cpu": true}',
}


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


@pytest.fixture(autouse=True)
def files(launch, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(launch.folder))
    monkeypatch.setenv("PATH", str(BIN), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    launch.write("show.py", SHOW)
    launch.write("hosts", "a slots=4\nb slots=4\nc slots=4\n")
    for name, text in FILES.items():
        launch.write(f"{name}.yaml", text)


def ranks_of(launch, program, line, nodes=1, env=None, also=()):
    """What each rank was given. `also` names more variables to look at."""
    out, port = f"{launch.folder}/out-{program[0]}", free_port()
    started = []
    for node in range(nodes):
        words = shlex.split(line.replace("{port}", str(port)).replace("{node}", str(node)))
        variables = {"OUT": out, "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
        started.append(launch.spawn([*program, *words], env=variables))
    for each in started:
        each.wait(0)
    ranks = [json.loads(path.read_text()) for path in sorted(Path().glob(f"out-{program[0]}*"))]
    assert ranks
    for rank in ranks:
        rank["env"] = {k: v for k, v in rank["env"].items() if COMPARED.fullmatch(k) or k in also}
    return ranks


@pytest.mark.slow
@needs("accelerate")
@pytest.mark.parametrize(
    ("line", "nodes"),
    [
        ("--config_file gpus.yaml --main_process_port {port} show.py -- a '$$b'", 1),
        ("--num_processes 3 --num_cpu_threads_per_process 2 --main_process_port {port} -m show", 1),
        pytest.param("--config_file zero.yaml --main_process_port {port} show.py", 1, marks=needs("deepspeed")),
        ("--config_file alone.yaml show.py -- '$$b'", 1),
        ("--multi_gpu --num_processes 4 --num_machines 2 --machine_rank {node} --main_process_ip 127.0.0.1 --main_process_port {port} show.py", 2),
    ],
    ids=["gpus", "default_file", "zero", "alone", "two_machines"],
)  # fmt: skip
def test_ranks_get_what_accelerate_gives_them(launch, line, nodes):
    launch.write("accelerate/default_config.yaml", FILES["fsdp"])
    also = "OMP_NUM_THREADS", "GROUP_RANK" if nodes > 1 else "LOCAL_WORLD_SIZE"
    theirs = ranks_of(launch, ["accelerate", "launch"], line, nodes, also=also)
    assert ranks_of(launch, ["launch"], line, nodes, also=also) == theirs


@pytest.mark.slow
@needs("deepspeed")
@pytest.mark.parametrize(
    ("line", "nodes"),
    [
        ("--num_gpus 2 --master_port {port} show.py -- a '$$b'", 1),
        ("-H hosts -i b:3,1 --no_ssh_check --master_addr 127.0.0.1 --no_local_rank --module show x", 1),
        ("-H hosts -e a:0,2@b@c:2,0 --no_ssh --node_rank {node} --master_addr 127.0.0.1 --master_port {port} show.py", 2),
    ],
    ids=["here", "one_host", "two_hosts"],
)  # fmt: skip
def test_ranks_get_what_deepspeed_gives_them(launch, line, nodes):
    options = {"env": {"CUDA_VISIBLE_DEVICES": "5,6"}, "also": ["CUDA_VISIBLE_DEVICES"]}
    theirs = ranks_of(launch, ["deepspeed"], line, nodes, **options)
    assert ranks_of(launch, ["launch"], line, nodes, **options) == theirs


def accelerates_parser(monkeypatch):
    from accelerate.commands.launch import launch_command_parser

    return launch_command_parser()


def deepspeeds_parser(monkeypatch):
    from deepspeed.launcher.runner import parse_args

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda parser, args: parser)
    return parse_args()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "parser"),
    [
        pytest.param(known.ACCELERATE, accelerates_parser, marks=needs("accelerate")),
        pytest.param(known.DEEPSPEED, deepspeeds_parser, marks=needs("deepspeed")),
    ],
)
def test_every_flag_of_the_installed_launcher_is_taken_or_refused_by_name(
    tool, parser, monkeypatch
):
    for action in parser(monkeypatch)._actions:
        for spelling in {*action.option_strings} - {"-h", "--help"}:
            if action.dest in known.SHARED_WITH_TORCHRUN[tool]:
                continue
            value = [] if action.nargs == 0 else ["1"]
            try:
                assert arguments.parse([spelling, *value, "t.py"], ()).translated
            except LaunchError as refusal:
                is_named = re.match(f"{spelling} is a flag of .*{tool}", str(refusal))
                assert is_named or action.dest in known.taken(tool), refusal
                assert "there is no flag" not in str(refusal)


def test_accelerate_counts_the_gpus_that_it_finds(launch):
    env = launch.fake_gpus()
    ranks = launch.plan("--num_processes", 2, "--gpu_ids", "1,3", "show.py", env=env)["ranks"]
    assert [rank["env"]["CUDA_VISIBLE_DEVICES"] for rank in ranks] == ["1,3"] * 2
    env["CUDA_VISIBLE_DEVICES"] = "1,2,3"
    for flag in ("--multi_gpu", "--no_local_rank"):
        assert len(launch.plan(flag, "show.py", env=env)["ranks"]) == 3


def test_accelerates_single_process_is_no_rank_and_still_gets_a_verdict(launch):
    launch.write("t.py", "import os\nraise KeyError(os.environ.get('LOCAL_RANK', 'no rank'))")
    run = launch("--config_file", "alone.yaml", "t.py", code=1)
    assert run.blame == ("exception", [0]) and "KeyError: 'no rank'" in run.err


def test_a_hostfile_starts_ranks_over_ssh_with_deepspeeds_variables(launch, tmp_path_factory):
    hosts = HostsHere(launch, tmp_path_factory.mktemp("hosts"))
    launch.write(".deepspeed_env", "FROM_FILE=a b\r\n\r\n")
    names = ["CROSS_RANK", "FROM_FILE", "NCCL_X", "MASTER_PORT"]
    launch.write("t.py", f"import os, sys; print(*sys.argv[1:], *map(os.getenv, {names}))")
    env = {"PATH": f"{hosts.folder}:{os.environ['PATH']}", "NCCL_X": "1"}
    port = free_port()
    flags = f"-H hosts --num_nodes 2 --num_gpus 2 --master_addr 127.0.0.1 --master_port {port}"
    run = launch(*flags.split(), "t.py", "x", env=env)
    assert run.log(3) == f"--local_rank=1 x 1 a b 1 {port}\n"
    assert "on this machine" in launch.cli("clean", ".", "--keep=0", "--dry-run").out
