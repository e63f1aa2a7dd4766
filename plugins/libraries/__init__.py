"""The packages that warm start may import once for all ranks.

tests/test_vouched.py proves each of them, by comparing warm ranks with cold ones.
"""

from pathlib import Path

from launcher.hookspecs import Preload, hookimpl

# What training scripts begin with.
_LEADING = """
    absl accelerate click datasets diffusers einops flax h5py huggingface_hub hydra jax jaxlib
    lightning matplotlib ml_collections numpy omegaconf optax orbax.checkpoint packaging pandas
    peft PIL psutil pyarrow pydantic pytest pytorch_lightning regex requests rich safetensors scipy
    sklearn sympy tensorboard tiktoken timm tokenizers torch torchmetrics torchvision tqdm
    transformers triton typing_extensions yaml
"""
# What those import if it happens to be installed.
_FOLLOWING = """
    IPython _cffi_backend attr bottleneck brotli chardet charset_normalizer cloudpickle colorama
    cuda.bindings cuda.pathfinder defusedxml dill etils filelock fsspec gmpy2 google.protobuf h2
    jinja2 joblib lz4 ml_dtypes numexpr opt_einsum optree pygments pynvml pytz sentencepiece
    setuptools simplejson sniffio socks socksio soundfile tabulate trio uvloop wcwidth zstandard
"""


@hookimpl
def launch_preload() -> Preload:
    return Preload(
        packages=(*_LEADING.split(), *_FOLLOWING.split()),
        bystanders=("wandb",),  # it makes temporary folders, and removes them at exit
        observer=Path(__file__).with_name("observer.py"),
    )
