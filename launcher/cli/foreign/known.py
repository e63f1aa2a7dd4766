"""Every flag of Accelerate and DeepSpeed: those that we take, and what to write for the others.

Names are spelt with underscores, as those programs document them.
"""

ACCELERATE, DEEPSPEED = "Accelerate", "DeepSpeed"

WITH_A_VALUE = {
    ACCELERATE: (
        "config_file", "num_processes", "num_machines", "machine_rank", "main_process_ip",
        "main_process_port", "gpu_ids", "num_cpu_threads_per_process",
    ),
    DEEPSPEED: ("hostfile", "include", "exclude", "num_nodes", "num_gpus", "ssh_port"),
}  # fmt: skip
SWITCHES = {
    ACCELERATE: ("multi_gpu", "cpu", "same_network"),
    DEEPSPEED: ("no_local_rank", "no_ssh", "no_ssh_check", "force_multi"),
}
SHARED_WITH_TORCHRUN = {
    ACCELERATE: (
        "tee", "log_dir", "role", "rdzv_backend", "rdzv_conf", "max_restarts", "monitor_interval",
        "module", "no_python",
    ),
    DEEPSPEED: ("master_addr", "master_port", "node_rank", "module", "no_python"),
}  # fmt: skip
ALIASES = {
    "-H": "hostfile",
    "-i": "include",
    "-e": "exclude",
    "-q": "quiet",
    "--num_accelerators": "num_gpus",
}

ON_A_TPU = "Write accelerator=tpu, with backend=ssh backend.tpu=NAME for a pod."
UNDER_MPI = "Write backend=ssh backend.hostfile=FILE, or start launch on each node with mpirun."
WITH_FP8 = "Set ACCELERATE_MIXED_PRECISION=fp8 and the ACCELERATE_FP8_* variables in job.env."
WITH_MEGATRON = "Set ACCELERATE_USE_MEGATRON_LM=true and the MEGATRON_LM_* variables in job.env."
ON_SAGEMAKER = "There is no SageMaker backend. Choose one of `launch list` with backend=NAME."
_BY_HOSTFILE = "Write backend=ssh with backend.hostfile=FILE or backend.hosts=[a,b]."
_BY_BACKEND = "Write backend=ssh or backend=slurm, or start launch on each node with mpirun."
_IN_THE_FILE = "in the file that --config_file names."
_DEEPSPEED_SETTINGS = (
    "deepspeed_config_file", "zero_stage", "offload_optimizer_device", "offload_param_device",
    "offload_optimizer_nvme_path", "offload_param_nvme_path", "gradient_accumulation_steps",
    "gradient_clipping", "zero3_init_flag", "zero3_save_16bit_model",
    "deepspeed_moe_layer_cls_names",
)  # fmt: skip
_TPU_FLAGS = ("tpu", "tpu_cluster", "no_tpu_cluster", "tpu_use_sudo", "vm")

_REFUSED = {
    ACCELERATE: {
        "mixed_precision": (
            f"Write job.env.ACCELERATE_MIXED_PRECISION=VALUE, or set mixed_precision {_IN_THE_FILE}"
        ),
        "debug": "Write job.env.ACCELERATE_DEBUG_MODE=true.",
        "enable_cpu_affinity": "Write job.env.ACCELERATE_CPU_AFFINITY=1.",
        "use_deepspeed": f"Set `distributed_type: DEEPSPEED` {_IN_THE_FILE}",
        "use_fsdp": f"Set `distributed_type: FSDP` {_IN_THE_FILE}",
        "use_parallelism_config": f"Add a parallelism_config section {_IN_THE_FILE}",
        "use_megatron_lm": WITH_MEGATRON,
        "env": "Write job.env.NAME=VALUE.",
        "main_training_function": "Call that function from the script itself.",
        "downcast_bf16": "Write job.env.XLA_DOWNCAST_BF16=1.",
        "deepspeed_hostfile": _BY_HOSTFILE,
        "deepspeed_exclusion_filter": _BY_HOSTFILE,
        "deepspeed_inclusion_filter": _BY_HOSTFILE,
        "deepspeed_multinode_launcher": _BY_BACKEND,
        "mpirun_hostfile": UNDER_MPI,
        "aws_access_key_id": ON_SAGEMAKER,
        "aws_secret_access_key": ON_SAGEMAKER,
        **dict.fromkeys(_TPU_FLAGS, ON_A_TPU),
        **{
            name: f"Set {name} under deepspeed_config {_IN_THE_FILE}"
            for name in _DEEPSPEED_SETTINGS
        },
    },
    DEEPSPEED: {
        "launcher": _BY_BACKEND,
        "launcher_args": "Give ssh's options in backend.ssh, or srun's in backend.srun.",
        "save_pid": "Leave it out. `launch cancel` ends a run, and `launch runs` lists them.",
        "enable_each_rank_log": "Logs are always kept by rank. Write run.root=DIR to say where.",
        "autotuning": "Tune with `deepspeed` itself, and give the script the config it writes.",
        "bind_cores_to_rank": "Write accelerator.bind_cpus=true, for the CPUs near each GPU.",
        "bind_core_list": "Write a job.wrapper that runs numactl. It can use ${local_rank}.",
        "venv_script": "Write 'backend.setup=[source FILE]', or job.python=PATH.",
        "log_level": "Leave it out. logs.console chooses which of the ranks' output is shown.",
    },
    "Accelerate and DeepSpeed": {
        "quiet": "Leave it out. logs.console chooses which of the ranks' output is shown.",
    },
}
_REFUSED_FAMILIES = {
    "dynamo_": "Set {name} under dynamo_config " + _IN_THE_FILE,
    "fsdp_": "Set {name} under fsdp_config " + _IN_THE_FILE,
    "parallelism_config_": "Set {name} under parallelism_config " + _IN_THE_FILE,
    "fp8_": WITH_FP8,
    "megatron_lm_": WITH_MEGATRON,
}


def taken(tool: str) -> tuple[str, ...]:
    return (*WITH_A_VALUE[tool], *SWITCHES[tool])


def refusal(name: str) -> tuple[str, str] | None:
    """Whose flag this is, and what to write instead. None unless it is one that we refuse."""
    for tool, refused in _REFUSED.items():
        if name in refused:
            return tool, refused[name]
    for prefix, instead in _REFUSED_FAMILIES.items():
        if name.startswith(prefix):
            return ACCELERATE, instead.format(name=name)
    return None
