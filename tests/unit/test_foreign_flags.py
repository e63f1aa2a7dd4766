"""Accelerate's and DeepSpeed's flags, as far as no process is needed."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from launcher import command
from launcher.cli import arguments
from launcher.errors import LaunchError

FSDP = "distributed_type: FSDP\nnum_processes: 4\nmixed_precision: fp16\nfsdp_config:\n  fsdp_version: 2\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "HF_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("hosts").write_bytes(
        b"\xef\xbb\xbf# ours\r\na slots=4\r\nb slots=4\r\nc slots=2 # old\r\n"
    )


def configs(line):
    return [each for _, each in arguments.parse(shlex.split(line), ("--multirun",)).configs()]


def refusal(line):
    with pytest.raises(LaunchError) as caught:
        configs(line)
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "nodes", "each"),
    [
        ("--multi_gpu --num_processes 16 --num-machines=4 --main_process_ip 127.0.0.1", 4, 4),
        ("--multi_gpu --num_processes 16 --num_machines 2 backend=slurm", 2, 8),
        ("--num_processes 1", 1, 1),
        ("--num_accelerators 3", 1, 3),
        ("-H hosts --num_nodes 2", 2, 4),
        ("--hostfile hosts --num_gpus 2", 3, 2),
        ("--hostfile hosts -e c", 2, 4),
        ("--hostfile hosts --include b:1,0@c", 2, 2),
    ],
)
def test_flags_give_the_job_its_shape(line, nodes, each):
    (config,) = configs(f"{line} t.py")
    assert (config.topology.max_nodes, config.topology.processes_per_node) == (nodes, each)


def test_accelerates_default_file_is_read_only_with_a_flag_of_accelerates():
    Path("accelerate").mkdir()
    Path("accelerate/default_config.yaml").write_text(FSDP)
    (config,) = configs("--num_processes 2 t.py")
    assert config.topology.processes_per_node == 2 and config.job.env["FSDP_VERSION"] == "2"
    for line in ("t.py", "--nproc-per-node 2 t.py", "--cpu t.py"):
        assert "FSDP_VERSION" not in configs(line)[0].job.env
    assert "default_config.yaml" in refusal("--num_machines 3 t.py")


AS_JSON = {"distributed_type": "FSDP", "num_processes": 4, "mixed_precision": "fp16"}
AS_JSON["fsdp_config"] = {"fsdp_version": 2}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("crlf.yaml", FSDP.replace("\n", "\r\n").encode("utf-8-sig")),
        ("wide.yaml", FSDP.encode("utf-16")),
        ("tabs.json", json.dumps(AS_JSON, indent="\t").encode("utf-8-sig")),
        ("json.yaml", json.dumps(AS_JSON, indent=2).encode()),
        (
            "old.yaml",
            FSDP.replace("mixed_precision: fp16", "fp16: true\ndynamo_backend: NO").encode(),
        ),
    ],
)
def test_a_config_file_means_the_same_however_it_was_saved(name, content):
    Path("plain.yaml").write_text(FSDP)
    Path(name).write_bytes(content)
    assert configs(f"--config_file {name} t.py") == configs("--config_file plain.yaml t.py")


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("", "has no settings"),
        ("- a", "a config is a mapping"),
        ("topology: {nodes: 2}", "has no distributed_type"),
        ("distributed_type: XLA", "accelerator=tpu"),
        ("distributed_type: [FSDP]", "Choose from"),
        ("distributed_type: FSDP", "Give --num_processes"),
        ("distributed_type: MULTI_CPU\nnum_processes: 2", "--nproc-per-node"),
        ("compute_environment: AMAZON_SAGEMAKER", "SageMaker"),
        (FSDP + "num_machine: 2", "no key num_machine"),
        (FSDP + "num_machines: two", "num_machines cannot be 'two'"),
        (FSDP + "gpu_ids: [0, 1]", "a list like 0,1"),
        (FSDP + "dynamo_config: 3", "is a section"),
        (FSDP + "debug: !!python/name:os.system", "cannot be read"),
        (FSDP + "debug: 2026-13-45", "cannot be read"),
        (FSDP + "  fsdp_sync_module_states: false", "needs fsdp_sync_module_states"),
        (FSDP.replace("fp16", "fp8"), "ACCELERATE_FP8_"),
        ("{distributed_type: DEEPSPEED, num_processes: 4, num_machines: 2}", "Set it to standard"),
    ],
)
def test_a_config_file_that_cannot_be_followed_is_refused_with_its_name(content, says):
    Path("a.yaml").write_text(content)
    message = refusal("--config_file a.yaml t.py")
    assert says in message and "a.yaml" in message


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--mixed_precision bf16", "job.env.ACCELERATE_MIXED_PRECISION"),
        ("--zero-stage=2", "zero_stage under deepspeed_config"),
        ("--launcher slurm", "backend=slurm"),
        ("--config_file none.yaml", "cannot read none.yaml"),
        ("--num_processes 2", "Add --multi_gpu"),
        ("--num_processes x", "whole number"),
        ("--num_processes --multi_gpu", "needs a value"),
        ("--multi_gpu --num_processes 3 --num_machines 2", "shared evenly"),
        ("--num_processes 2 --num_gpus 2", "flags of one of them"),
        ("--num_processes 2 --nnodes 2", "--nnodes is not a flag of Accelerate"),
        ("--num_nodes 2", "Give --hostfile"),
        ("-H none", "cannot read none"),
        ("-H hosts", "a and c differ"),
        ("-H hosts --num_nodes 4", "the hostfile has 3"),
        ("-H hosts -i d", "not among the hosts"),
        ("-H hosts -i c:2", "device 2 of c"),
        ("-H hosts -e a@b@c", "leaves no device"),
        ("-H hosts -i a --num_gpus 1", "exclude each other"),
        ("-H hosts -e c --no_ssh", "needs --node_rank"),
        ("--num_gpu 2", "Did you mean --num_gpus?"),
        ("--nodes 2", "Did you mean --nnodes?"),
        ("backend.setup=[x]", "backend=kubernetes or backend=slurm or backend=ssh"),
        ("--multirun job.args.lr=interval(0.1,1)", "no list of values"),
        ("--multirun job.args.lr=tag(log,interval(0.1,1))", "no list of values"),
        ("--multirun job.args.lr=glob(*)", "no list of values"),
        ("--multirun app.py lr=1,2", "job.arg_style=hydra job.args.lr=1,2"),
    ],
)
def test_a_refusal_says_what_to_write(line, says):
    assert says in refusal(f"{line} t.py")


@pytest.mark.parametrize(
    "flag", ["--num_cpus", "--num_workers", "--max_steps", "--model", "--config_json"]
)
def test_a_flag_that_only_looks_alike_is_not_suggested(flag):
    assert "Did you mean" not in refusal(f"{flag} 2 t.py")


@pytest.mark.parametrize(
    ("words", "passed"),
    [
        ("+job.args.a.b=2 job.args.c=3 job.arg_style=hydra", ["+a.b=2", "c=3"]),
        ("job.arg_style=hydra ++job.args.a={b:2}", ["++a.b=2"]),
        ("job.arg_style=hydra +job.args.+a=2", ["+a=2"]),
        ("job.arg_style=hydra +job.args.a=2 job.args.b=${job.args.a}", ["+a=2", "b=2"]),
        ("job.arg_style=hydra +roles.r.job.args.a=2", ["+a=2"]),
        ("+job.args.a=2", ["--a", "2"]),
    ],
)
def test_a_plus_reaches_only_a_hydra_app(words, passed):
    (config,) = configs(f"{words} -- app")
    assert command.assemble(config.programs[0])[1:] == passed


def test_an_app_may_sweep_by_itself():
    assert len(configs("--multirun app.py --multirun lr=1,2")) == 1
    assert len(configs("--multirun job.args.a=1,2 app.py gpus=0,1")) == 2


def test_torchruns_flags_import_nothing_of_the_other_launchers():
    code = "import sys; from launcher.cli import arguments; arguments.parse(['--nnodes=1', 't.py'], ()); print(*sys.modules)"
    assert "foreign" not in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_deepspeeds_first_devices_are_not_taken_from_a_scheduler():
    (here,), (queued,) = configs("--num_gpus 2 t.py"), configs("--num_gpus 2 backend=slurm t.py")
    assert here.job.env["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert "CUDA_VISIBLE_DEVICES" not in queued.job.env
