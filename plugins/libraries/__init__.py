"""The packages that warm start may import once for all ranks, and what they need in a rank.

tests/process/test_vouched.py proves each of them, by comparing warm ranks with cold ones.
"""

from pathlib import Path

from launcher.hookspecs import Preload, hookimpl

# What training scripts begin with.
_LEADING = """
    absl accelerate click datasets diffusers einops flax h5py huggingface_hub hydra jax jaxlib
    lightning matplotlib ml_collections numpy omegaconf optax orbax.checkpoint packaging pandas
    peft PIL psutil pyarrow pydantic pytest pytorch_lightning regex requests rich rootutils
    safetensors scipy sklearn sympy tensorboard tiktoken timm tokenizers torch torchao torchdata
    torchmetrics torchtitan torchtune torchvision tqdm transformers triton trl typing_extensions
    yaml
"""
# What those import if it happens to be installed.
_FOLLOWING = """
    IPython _cffi_backend aiohttp attr attrs bottleneck brotli chardet charset_normalizer
    cloudpickle colorama cuda.bindings cuda.pathfinder defusedxml dill etils filelock fsspec gmpy2
    google.protobuf h2 jax_cuda12_plugin jax_cuda13_plugin jinja2 joblib lz4 ml_dtypes numexpr
    opt_einsum optree pygments pynvml pytz sentencepiece setuptools simplejson sniffio socks
    socksio soundfile tabulate trio uvloop wcwidth zstandard
"""
# Ranks are forked where these read their rank, which is before they come to torch._dynamo.
_IMPORT_DYNAMO = ("lightning", "pytorch_lightning")
# torch.cuda.is_available() reads this first. Should that change, observer.py notices afterwards.
_WARNING_SIGNS = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": (
        "asks torch for its cuda devices, which no forked process could then use"
    )
}
_CHANGERS = (
    r"rootutils\.(\w+\.)*(autosetup|set_root|setup_root)",  # loads .env, and adds to sys.path
    r"trl\.(\w+\.)*TrlParser",  # sets the variables under `env:` in its --config file
)


@hookimpl
def launch_preload() -> Preload:
    return Preload(
        packages=(*_LEADING.split(), *_FOLLOWING.split()),
        bystanders=("wandb",),  # it makes temporary folders, and removes them at exit
        observer=Path(__file__).with_name("observer.py"),
        in_every_rank=Path(__file__).with_name("hydra_folder.py"),
        always_imports=dict.fromkeys(_IMPORT_DYNAMO, ("torch._dynamo",)),
        warning_signs=_WARNING_SIGNS,
        changers=_CHANGERS,
    )
