import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT

from launcher.testing import conformance

PIP = [
    sys.executable,
    "-m",
    "pip",
    "install",
    "--quiet",
    "--no-deps",
    "--no-index",
    "--no-build-isolation",
]


@pytest.fixture(scope="module", params=["examples/plugin", "tests/data/plugin-1"])
def example(tmp_path_factory, request):
    """tests/data/plugin-1 is the example as the first release had it. Never edit it."""
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(ROOT / request.param, folder / "source")
    subprocess.run(
        [*PIP, "--target", folder / "site", folder / "source"], check=True, capture_output=True
    )
    return {"PYTHONPATH": str(folder / "site")}


def test_the_example_plugin(launch, example):
    for board in ("b0", "b1"):
        launch.write(f"dev/{board}", "")
    env = example | {"FPGA_DEV": "dev", "FPGA_JOURNAL": "journal"}
    assert (
        launch("+recipe=fpga_pair", "accelerator.mhz=300", "backend=nice", env=env).log(1)
        == "b1\n300\n"
    )
    heard = [json.loads(line)["event"] for line in Path("journal").read_text().splitlines()]
    assert heard[0] == "node_joined" and heard[-1] == "finished"
    assert launch.plan("--", "true", env=env)["accelerator"] == "fpga"
    assert "Did you mean accelerator.mhz?" in launch.refuses(
        "+recipe=fpga_pair", "accelerator.mzh=1", env=env
    )
    assert "whole number" in launch.refuses("+recipe=fpga_pair", "accelerator.mhz=fast", env=env)
    assert "+recipe=fpga_pair" in launch.cli("list", env=env).out


def test_the_example_plugin_passes_the_conformance_checks(launch, example):
    checks = (
        "from launcher.testing.conformance import *; from launcher.store import connect\n"
        "check_accelerator('fpga'); check_store(lambda: connect('kept://kv'))\n"
        "check_job(['backend=nice', 'store=kept', 'framework=pmi'])"
    )
    assert launch.spawn([sys.executable, "-c", checks], env=example).wait(0).out.count("met") == 4


@pytest.mark.parametrize("name", ["cpu", "cuda", "rocm", "tpu", "npu"])
def test_ours_pass_them_too(name):
    conformance.check_accelerator(name)


def test_a_listener_that_raises_harms_nothing(launch, example):
    run = launch("--", "sleep", "0.3", env=example | {"FPGA_JOURNAL": "/no/such/folder"})
    assert (
        run.err.count("the plugin fpga's listener raised FileNotFoundError") >= 1
        and run.cause is None
    )


@pytest.mark.parametrize(
    "source",
    [
        "import absent",
        "raise SystemExit(3)",
        "from launcher.hookspecs import *\n@hookimpl\ndef launch_providers(wrong): pass",
    ],
)
def test_a_broken_plugin_breaks_only_its_own_jobs(launch, source):
    launch.write("site/odd.py", source)
    launch.write("site/odd-1.dist-info/METADATA", "Name: odd\nVersion: 1")
    launch.write("site/odd-1.dist-info/entry_points.txt", "[launch.plugins]\nodd = odd")
    env = {"PYTHONPATH": "site"}
    launch("--", "true", env=env)
    assert "The plugin odd failed to load" in launch.refuses("backend=odd", "--", "true", env=env)
    assert "FAILED TO LOAD" in launch.cli("list", env=env).out


@pytest.mark.thorough
def test_doctor(launch):
    run = launch.cli("doctor", env={"GLOO_SOCKET_IFNAME": "nope0"}, code=1)
    assert (
        "PROBLEM  GLOO_SOCKET_IFNAME names nope0" in run.out
        and "PROBLEM  a collective failed" in run.out
    )
    assert run.out.count("PROBLEM") + run.out.count("\nwarning ") == run.out.count("fix: ")
    healthy = launch.cli("doctor", code=None).out
    assert "a collective of 2 ranks works, with torch" in healthy and "ok       jax 0." in healthy


def imports(path):
    """Absolute imports that run, as opposed to those for the type checker."""
    tree = ast.parse(path.read_text())
    typing_only = {
        id(n)
        for node in tree.body
        if "TYPE_CHECKING" in ast.dump(getattr(node, "test", ast.Pass()))
        for n in ast.walk(node)
    }
    for node in (node for node in ast.walk(tree) if id(node) not in typing_only):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


TORCH_FILES_IN_RANKS = ("captured", "collectives", "meeting", "recorder", "versions")


def test_what_may_be_imported_where():
    """The layers themselves are held by import-linter."""
    in_ranks = [
        "launcher/worker/**/*.py",
        "plugins/*/observer.py",
        "plugins/libraries/remote_module.py",
        *(f"plugins/torch/{name}.py" for name in TORCH_FILES_IN_RANKS),
    ]
    rules = [
        *(
            (pattern, lambda name: name.split(".")[0] in sys.stdlib_module_names)
            for pattern in in_ranks
        ),
        (
            "plugins/**/*.py",
            lambda name: "launcher" not in name or name in ("launcher.hookspecs", "launcher.store"),
        ),
        ("launcher/*/*.py", lambda name: not name.startswith("launcher.plugins")),
        ("launcher/[acdmnprs]*/*.py", lambda name: name.split(".")[0] not in ("torch", "jax")),
    ]
    for pattern, allowed in rules:
        files = [path for path in ROOT.glob(pattern) if "examples" not in path.parts]
        assert files and not [
            (path, name) for path in files for name in imports(path) if not allowed(name)
        ]


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "import launcher.node.agent, launcher.registry; launcher.registry.installed()",
            {"hydra", "omegaconf", "rich", "torch", "jax"},
        ),
        ("import launcher.elastic, launcher.api, launcher.store", {"torch", "jax"}),
        ("import launcher.cli.run", {"launcher.control", "launcher.node.peers"}),
        ("import launcher.testing.plugin", {"hydra", "psutil", "launcher.config", "cloudpickle"}),
    ],
)
def test_what_is_never_loaded(code, absent):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True
    )
    assert absent.isdisjoint(loaded.split())


def test_a_wheel_runs_its_recipes_with_neither_torch_nor_jax(launch):
    caches = shutil.ignore_patterns("__pycache__")  # where other tests' files come and go
    for name in ("launcher", "conf", "plugins", "recipes", "examples"):
        shutil.copytree(ROOT / name, f"source/{name}", symlinks=True, ignore=caches)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    subprocess.run([*PIP, "--target", "site", "./source"], check=True, capture_output=True)
    shutil.rmtree("source")
    assert {path.name.split("-")[0] for path in Path("site").iterdir()} == {
        "launcher",
        "hydra_plugins",
        "rank_launcher",
        "bin",
    }
    assert Path("site/rank_launcher-boot.pth").exists()
    for name in ("torch", "jax"):
        launch.write(f"site/{name}.py", "raise ImportError")
    env = {"PYTHONPATH": os.path.abspath("site")}
    assert "/site/launcher/examples/hello.py" in launch.cli("plan", "+recipe=hello", env=env).out
    run = launch("+recipe=hello", env=env)
    assert run.out.count("we count 10") == 4 and launch.cli("report", run.dir, "--html", env=env)
