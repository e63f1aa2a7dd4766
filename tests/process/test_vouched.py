"""Prove each package that plugins/libraries vouches for. `./dev matrix vouched` has them all."""

import importlib.util
import json
import re
import shutil
import sys

import pytest
from harness import ROOT

from launcher.plugins.libraries import launch_preload

# Where a package's bare import does little: what scripts really begin with.
IMPORTS = {
    "absl": "from absl import app, flags, logging",
    "accelerate": "from accelerate import Accelerator",
    "datasets": "from datasets import load_dataset",
    "diffusers": "from diffusers import DDPMScheduler",
    "einops": "import einops.layers.torch",
    "flax": "from flax import linen, nnx",
    "huggingface_hub": "from huggingface_hub import HfApi, hf_hub_download",
    "jax": "import jax.numpy",
    "jax_cuda12_plugin": "import jax.numpy, jax_cuda12_plugin",
    "jax_cuda13_plugin": "import jax.numpy, jax_cuda13_plugin",
    "matplotlib": "import matplotlib.pyplot",
    "numpy": "import numpy.random",
    "PIL": "from PIL import Image",
    "pydantic": "from pydantic import BaseModel",
    "rich": "import rich.progress",
    "scipy": "import scipy.stats, scipy.signal",
    "sklearn": "import sklearn.metrics, sklearn.model_selection",
    "tensorboard": "from torch.utils.tensorboard import SummaryWriter",
    "torch": "import torch.distributed.fsdp, torch.multiprocessing, torch.utils.data",
    "torchao": "import torchao.float8, torchao.quantization",
    "torchdata": "from torchdata.stateful_dataloader import StatefulDataLoader",
    "torchtitan": "import torchtitan.config, torchtitan.trainer, torchtitan.models.llama3",
    "torchtune": "from torchtune import config, modules, training, utils",
    "tqdm": "from tqdm.auto import tqdm",
    "transformers": "from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer",
    "trl": "from trl import SFTConfig, TrlParser, SFTTrainer, DPOTrainer, GRPOTrainer",
}

# The imports that are not preloaded to their end, and why. docs/warm-start.md lists them too.
STOPS = {
    "diffusers": "asks torch for its cuda devices",
    "lightning": "reads LOCAL_RANK",
    "pytorch_lightning": "reads LOCAL_RANK",
    "timm": "imports wandb",
    "torchao": "asks torch for its cuda devices",
    "torchmetrics": "reads LOCAL_RANK",
    "torchtitan": "asks torch for its cuda devices",
    "torchtune": "asks torch for its cuda devices",
    "trl": "imports wandb",
}

# The files in the home or working folder that an import may open: settings and caches.
SETTINGS = re.compile(r"matplotlib|/t\.py$|/__editable__")

# No result depends on these: addresses, times, caches, what a loop has left in its variable, and the
# order in which operators were first used. The portrait lists the finders apart, without ours.
INCIDENTAL = re.compile(
    r"""
    _?ctypes\._\w+_addr | torch\._C\._dynamo\.guards\._torchinductor_\w+
    | numpy\.f2py\.rules\.(generationtime|module_rules)
    | .*\.modules | sys\.path_importer_cache | encodings\._cache | linecache\.cache
    | orbax\.checkpoint\._src\.path\.atomicity\._LAST_CHECKPOINT_WRITE_TIME
    | logging\._startTime | torch\._dynamo\.variables\.torch_function\.banned_attrs
    | torch\.distributed\._composable\.contract\.(REGISTRY|STATE)_KEY
    | inspect\.(_filesbymodname|modulesbyfile) | .*\.__warningregistry__
    | sys\.meta_path | torch\.ops\._dir
    | joblib\._multiprocessing_helpers\.name | scipy\.sparse\._data\.name
    """,
    re.VERBOSE,
)


def installed(package):
    return all(importlib.util.find_spec(name) for name in (package.partition(".")[0], package))


@pytest.fixture(params=launch_preload().packages)
def package(request):
    if not installed(request.param):
        pytest.skip("not installed")
    return request.param


def statement(package):
    return IMPORTS.get(package, f"import {package}")


@pytest.mark.quick_cases("numpy")
def test_ranks_get_what_their_own_imports_would_give(launch, both, package):
    # Where ranks are forked in mid-import, torch._dynamo is preloaded for a program that looks as
    # if it trains. The portrait is imported in a way that does not rule that out.
    trains = "# Trainer" if package in STOPS else ""
    portrait = "getattr(__builtins__, '__import__')('portrait').write()"
    if package == "torch":  # torch._dynamo is preloaded, so compare after the rank's import of it
        portrait = f"torch.optim.SGD([torch.ones(1)]); {portrait}"
    launch.write("t.py", f"{statement(package)}\n{portrait} {trains}")
    shutil.copy(ROOT / "tests/support/portrait.py", ".")
    runs = both("accelerator=cpu", "job.args.n=${rank}", "--", "t.py", env={"PYTHONHASHSEED": "0"})
    warm, cold = ([json.loads(run.log(rank, "portrait.json")) for rank in (0, 1)] for run in runs)
    faults = {}
    for name in cold[0].keys() & cold[1].keys():
        if INCIDENTAL.fullmatch(name):
            continue
        if cold[0][name] != cold[1][name]:
            if warm[0].get(name) == warm[1].get(name):
                faults[name] = "is the same in every rank"
        elif warm[1].get(name) != cold[1][name]:
            faults[name] = f"is {warm[1].get(name)!s:.200}, not {cold[1][name]!s:.200}"
    assert not faults, "\n".join(f"{name} {faults[name]}" for name in sorted(faults))
    assert STOPS.get(package, "t.py:2 ") in runs[0].started["stopped"]


@pytest.mark.slow
@pytest.mark.parametrize(("package", "late"), launch_preload().always_imports.items())
def test_a_package_makes_the_late_imports_that_it_is_said_to(launch, package, late):
    if not installed(package):
        pytest.skip("not installed")
    launch.write("t.py", f"import sys, {package}\nprint(*(name in sys.modules for name in {late}))")
    run = launch("--", "t.py")
    assert set(run.log().split()) == {"True"}
    assert {f"import {name}" for name in late} <= set(run.events("ranks_started")[0]["preloaded"])


@pytest.mark.quick_cases("numpy")
def test_no_import_opens_a_file_that_a_job_might_write(launch, package):
    """A restart does not import again, so it would not see what the last attempt has written."""
    launch.write(
        "t.py",
        f"""
        import os, sys
        opened = []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(args[0]))
        {statement(package)}
        print(*{{os.path.abspath(os.fsdecode(path)) for path in opened if type(path) is not int}})
        """,
    )
    env = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(launch.folder))
    opened = launch.spawn([sys.executable, "t.py"], env=env).wait(0).out.split()
    inside = [path for path in opened if path.startswith(str(launch.folder))]
    assert not [path for path in inside if not SETTINGS.search(path)]
