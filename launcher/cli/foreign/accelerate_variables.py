"""The variables by which `accelerate launch` hands its settings to the library in each rank.

Tests compare these tables with what the installed Accelerate does.
"""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from launcher.cli.foreign import known
from launcher.cli.foreign.translation import whole_number
from launcher.errors import LaunchError

Settings = Mapping[str, Any]


class _Variable(NamedTuple):
    setting: str
    default: object = None
    """With None, the variable is set only if the setting is."""
    is_lowered: bool = False


def _family(prefix: str, is_lowered: bool = False, **defaults: object) -> dict[str, _Variable]:
    """Variables that are named as their settings are, in capitals."""
    return {
        f"{prefix}{name}".upper(): _Variable(f"{prefix}{name}", default, is_lowered)
        for name, default in defaults.items()
    }


_DYNAMO = {
    "ACCELERATE_DYNAMO_MODE": _Variable("dynamo_mode", "default"),
    "ACCELERATE_DYNAMO_USE_FULLGRAPH": _Variable("dynamo_use_fullgraph", False),
    "ACCELERATE_DYNAMO_USE_DYNAMIC": _Variable("dynamo_use_dynamic"),
    "ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION": _Variable(
        "dynamo_use_regional_compilation", False
    ),
}
_FSDP = {
    "FSDP_TRANSFORMER_CLS_TO_WRAP": _Variable("fsdp_transformer_layer_cls_to_wrap"),
    **_family(
        "fsdp_",
        version=1,
        sharding_strategy="FULL_SHARD",
        min_num_params=10**8,
        auto_wrap_policy=None,
        backward_prefetch=None,
        state_dict_type=None,
        ignored_modules=None,
    ),
    **_family(
        "fsdp_",
        is_lowered=True,
        reshard_after_forward=True,
        offload_params=False,
        forward_prefetch=False,
        use_orig_params=True,
        cpu_ram_efficient_loading=True,
        sync_module_states=True,
        activation_checkpointing=False,
        activation_checkpointing_offload=False,
    ),
}
_DEEPSPEED = {
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": _Variable("gradient_accumulation_steps"),
    "ACCELERATE_GRADIENT_CLIPPING": _Variable("gradient_clipping", is_lowered=True),
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": _Variable("zero_stage"),
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": _Variable(
        "offload_optimizer_device", is_lowered=True
    ),
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": _Variable("offload_param_device", is_lowered=True),
    "ACCELERATE_DEEPSPEED_ZERO3_INIT": _Variable("zero3_init_flag", is_lowered=True),
    "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL": _Variable(
        "zero3_save_16bit_model", is_lowered=True
    ),
    "ACCELERATE_DEEPSPEED_CONFIG_FILE": _Variable("deepspeed_config_file"),
    "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES": _Variable("deepspeed_moe_layer_cls_names"),
}
_PARALLEL = "parallelism_config_"
_PARALLELISM = _family(
    _PARALLEL,
    dp_replicate_size=1,
    dp_shard_size=1,
    tp_size=1,
    cp_size=1,
    cp_backend="torch",
    sp_size=1,
    sp_backend="deepspeed",
)
_WITH_A_SIZE_ABOVE_ONE = {
    "cp_size": _family(_PARALLEL, cp_comm_strategy="allgather"),
    "sp_size": _family(
        _PARALLEL,
        sp_seq_length="None",
        sp_seq_length_is_variable=True,
        sp_attn_implementation="sdpa",
    ),
}
_COMPILERS = (
    "NO", "EAGER", "AOT_EAGER", "INDUCTOR", "AOT_TS_NVFUSER", "NVPRIMS_NVFUSER", "CUDAGRAPHS",
    "OFI", "FX2TRT", "ONNXRT", "TENSORRT", "AOT_TORCHXLA_TRACE_ONCE", "TORCHXLA_TRACE_ONCE", "TVM",
)  # fmt: skip


def for_one_process(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    is_on_cpu = bool("cpu" in settings or settings.get("use_cpu"))
    variables = _always(settings) | _unless_deepspeed(settings, environ)
    variables["ACCELERATE_USE_CPU"] = str(is_on_cpu)
    if is_on_cpu:
        variables |= {"KMP_AFFINITY": "granularity=fine,compact,1,0", "KMP_BLOCKTIME": "1"}
    return variables


def for_ranks(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    variables = _always(settings) | _parallelism(settings)
    if settings["distributed_type"] == "DEEPSPEED":
        return variables | _deepspeed(settings, environ)
    if settings["distributed_type"] == "FSDP":
        variables |= _fsdp(settings)
    return variables | _unless_deepspeed(settings, environ)


def _filled(table: Mapping[str, _Variable], settings: Settings) -> dict[str, str]:
    variables = {}
    for name, variable in table.items():
        value = settings.get(variable.setting, variable.default)
        if value is None and variable.default is None:
            continue
        variables[name] = str(value).lower() if variable.is_lowered else str(value)
        if "\0" in variables[name]:
            raise LaunchError(f"{variable.setting} cannot hold a NUL character. Remove it.")
    return variables


def _always(settings: Settings) -> dict[str, str]:
    precision = str(settings.get("mixed_precision") or "no").lower()
    if precision not in ("no", "fp16", "bf16"):
        instead = known.WITH_FP8 if precision == "fp8" else "Choose from: no, fp16, bf16."
        raise LaunchError(f"launch does not take mixed_precision {precision[:80]}. {instead}")
    variables = {"ACCELERATE_MIXED_PRECISION": precision}
    if settings.get("debug"):
        variables["ACCELERATE_DEBUG_MODE"] = "true"
    return variables


def _unless_deepspeed(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    compiler = str(settings.get("dynamo_backend") or "no").upper()
    if compiler not in _COMPILERS:
        choices = ", ".join(_COMPILERS)
        raise LaunchError(f"dynamo_backend cannot be {compiler[:80]}. Choose from: {choices}.")
    return {
        "ACCELERATE_DYNAMO_BACKEND": compiler,
        **_filled(_DYNAMO, settings),
        "OMP_NUM_THREADS": str(_threads(settings, environ)),
    }


def _threads(settings: Settings, environ: Mapping[str, str]) -> int:
    if "num_cpu_threads_per_process" in settings:
        return whole_number(
            settings["num_cpu_threads_per_process"], "--num_cpu_threads_per_process"
        )
    if "OMP_NUM_THREADS" in environ:
        return whole_number(environ["OMP_NUM_THREADS"], "OMP_NUM_THREADS")
    if settings.get("use_cpu"):
        import psutil

        per_node = settings["num_processes"] // settings["num_machines"]
        return max(1, int((psutil.cpu_count(logical=False) or 1) // per_node))
    return 1


def _fsdp(settings: Settings) -> dict[str, str]:
    loads_once = settings.get("fsdp_cpu_ram_efficient_loading", True)
    if loads_once and not settings.get("fsdp_sync_module_states", True):
        raise LaunchError(
            "fsdp_cpu_ram_efficient_loading needs fsdp_sync_module_states. Set that to true."
        )
    return {"ACCELERATE_USE_FSDP": "true", **_filled(_FSDP, settings)}


def _deepspeed(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    # The library refuses settings that DeepSpeed's own JSON file also has, so it is told of them.
    from_the_file = [str(key).lower() for key in settings["deepspeed_config"]]
    if settings.get("mixed_precision") is not None:
        from_the_file.append("mixed_precision")
    folders = [*environ.get("PYTHONPATH", "").split(":"), os.getcwd()]
    return {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_CONFIG_DS_FIELDS": ",".join(from_the_file),
        "PYTHONPATH": ":".join(filter(None, folders)),
        **_filled(_DEEPSPEED, settings),
    }


def _parallelism(settings: Settings) -> dict[str, str]:
    if not settings.get("parallelism_config"):
        return {}
    variables = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", **_filled(_PARALLELISM, settings)}
    for size, table in _WITH_A_SIZE_ABOVE_ONE.items():
        if whole_number(settings.get(_PARALLEL + size, 1), _PARALLEL + size) > 1:
            variables |= _filled(table, settings)
    return variables
