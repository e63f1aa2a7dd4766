"""What is off is said once on the console, and in `launch plan` where it can be known."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import LIBRARY


def make_venv(name, *options):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", *options, name], check=True)
    return next(Path(name).glob("lib/python3.*/site-packages")).absolute()


@pytest.fixture
def said(launch):
    """Checks that the plan and the console each have the line once."""

    def check(line, *words, **options):
        assert launch.cli("plan", *words, **options).out.count(line) == 1
        assert launch(*words, ranks=2, **options).err.count(line) == 1

    return check


@pytest.mark.parametrize(
    ("source", "words", "line"),
    [
        ("import lib\nimport torch", [], "torch is imported by each rank, not once for all, because t.py:1 imports lib, which nobody vouches for"),
        ("print()\nimport jax", [], "jax is imported by each rank, not once for all, because t.py:1 could affect later imports"),
        ("import torch", ["job.wrapper=env"], "torch is imported by each rank, not once for all, because job.wrapper has to start each rank itself"),
        ("import json", ["job.preload=[absent]"], "job.preload names absent, which the ranks' Python cannot find"),
    ],
    ids=["a package", "a line", "a wrapper", "a misspelt name"],
)  # fmt: skip
@pytest.mark.quick_cases("a package")
def test_what_is_not_preloaded(launch, said, source, words, line):
    launch.write(f"{LIBRARY}/lib.py", "")
    said(line, *words, "--", launch.write("t.py", source), env={"PYTHONPATH": LIBRARY})


def install(launch, files, requires=""):
    """Install the package `kit`. Returns the variables with which it is found."""
    for name, text in files.items():
        launch.write(f"{LIBRARY}/kit/{name}", text)
    launch.write(f"{LIBRARY}/kit-1.dist-info/METADATA", f"Name: kit\nVersion: 1\n{requires}")
    launch.write(f"{LIBRARY}/kit-1.dist-info/RECORD", "kit/__init__.py,,")
    return {"PYTHONPATH": LIBRARY}


@pytest.mark.parametrize("program", ["-m kit.train", "./kit"])
@pytest.mark.quick_cases("-m kit.train")
def test_an_installed_program_that_imports_torch_itself_is_named(launch, said, program):
    files = {"__init__.py": "from . import _compat", "_compat.py": "print()"}
    env = install(launch, files | {"train.py": "import torch\ndef main(): pass"})
    launch.write("kit", f"#!{sys.executable}\nfrom kit.train import main\nmain()")
    line = "torch is imported by each rank, not once for all, because kit/_compat.py:1 could affect"
    said(line, "--", *program.split(), env=env)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "why"),
    [
        ("def train(): import torch", "t.py:2 calls kit.train, which could affect later imports"),
        ("import os; os.getenv('RANK')\ndef train(): import torch", "kit reads RANK"),
    ],
    ids=["in a function", "after reading RANK"],
)
def test_plan_finds_out_that_a_vouched_package_leaves_torch_to_ranks(launch, said, library, why):
    env = install(launch, {"__init__.py": library}, "Requires-Dist: torch")
    launch.write("t.py", "import kit\nkit.train()")
    line = f"torch is imported by each rank, not once for all, because {why}"
    said(line, "job.preload=[kit]", "--", "t.py", env=env)


@pytest.mark.slow
def test_plan_finds_out_that_a_vouched_package_brings_torch_with_it(launch):
    files = {"__init__.py": "import os, torch\nRANK = os.getenv('RANK')"}
    env = install(launch, files, "Requires-Dist: torch")
    launch.write(
        "t.py",
        "import kit\nopen('ran', 'w')\nprint(kit.RANK, kit.torch.optim.SGD([kit.torch.ones(1)]))",
    )
    # With job.preload alone, torch._dynamo would not go ahead of the rest of the package.
    launch.write(
        f"{LIBRARY}/vouch.py",
        """
        from launcher.hookspecs import Preload, hookimpl
        @hookimpl
        def launch_preload(): return Preload(packages=["kit"])
        """,
    )
    launch.write(f"{LIBRARY}/kit-1.dist-info/entry_points.txt", "[launch.plugins]\nvouch = vouch")
    words = "--", "t.py"
    plan = launch.plan(*words, env=env)
    assert plan["preload"] == ["import torch", "import torch._dynamo"] and not Path("ran").exists()
    assert "the rest of the imports, because kit reads RANK" in " ".join(plan["notes"])
    run = launch(*words, ranks=2, env=env)
    assert run.events("ranks_started")[0]["preloaded"] == plan["preload"]
    assert run.log(1).startswith("1 SGD")


@pytest.mark.slow
def test_nothing_is_said_when_all_is_well(launch):
    launch.write("t.py", "import torch")
    assert launch.plan("--", "t.py")["preload"] == ["import torch"]
    for how in ("auto", "false"):
        run = launch(f"job.warm_start={how}", "timeouts.hang=60", "--", "t.py")
        assert run.err.startswith("launch: succeeded")


def test_a_python_that_skips_our_hook(launch, said):
    line = "not observed, so timeouts.hang and timeouts.stall cannot work: -I makes Python skip"
    said(line, "--", sys.executable, "-I", launch.write("t.py", ""))


@pytest.mark.parametrize(
    ("wrapper", "why"),
    [
        ("exec env -i TEST_MARK=$TEST_MARK other/bin/python", "a wrapper has cleared the environment"),
        ("PYTHONPATH=src other/bin/python", "a wrapper has replaced PYTHONPATH"),
        ("other/bin/python -E", "-E makes Python skip our start-up hook"),
    ],
)  # fmt: skip
def test_a_wrapper_that_hides_the_ranks(launch, wrapper, why):
    make_venv("other")
    launch.write("t.py", "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)")
    launch.write("go.sh", f"#!/bin/sh\n{wrapper} t.py")
    run = launch.start("--", "./go.sh").until(why)
    Path("go").touch()
    assert run.wait(0).err.count("rank 0 is not observed, so timeouts.hang") == 1


def test_a_hang_timeout_for_a_program_that_is_not_python(launch):
    assert "ranks 0-1 are not observed" in launch("timeouts.hang=5", "--", "true", ranks=2).err
    assert "not observed" not in launch("--", "true").err


def test_another_environment_is_active(launch, said):
    make_venv("other")
    launch.write("t.py", "")
    env = {"VIRTUAL_ENV": str(launch.folder / "other")}
    said(
        f"{launch.folder}/other is active, but the ranks run in {sys.prefix}", "--", "t.py", env=env
    )
    run = launch(f"job.python={launch.folder}/other", "--", "t.py", env=env)
    assert "is active" not in run.err


def put_torch(folder, version):
    """Only what says which version it is. Planning must not import it."""
    (folder / "torch").mkdir(parents=True, exist_ok=True)
    (folder / "torch/__init__.py").write_text("raise SystemExit")
    (folder / "torch/version.py").write_text(f"__version__ = {version!r}\n")


@pytest.mark.parametrize("place", ["site-packages", "user site", ".pth", "PYTHONPATH"])
def test_torchs_version_is_asked_of_the_ranks_python(launch, place):
    packages = make_venv("other", *["--system-site-packages"] * (place == "user site"))
    scheme = {"userbase": str(launch.folder / "home")}
    folder = {
        "site-packages": packages,
        "user site": Path(sysconfig.get_path("purelib", "posix_user", scheme)),
    }.get(place, launch.folder / "elsewhere")
    env = {"PYTHONUSERBASE": scheme["userbase"]}
    if place == ".pth":
        (packages / "more.pth").write_text(str(folder))
    if place == "PYTHONPATH":
        env["PYTHONPATH"] = "elsewhere"
    words = "job.python=other/bin/python", "--", launch.write("t.py", "import torch")
    put_torch(folder, "2.9.1+cu128")
    assert "not been tested" not in str(launch.plan(*words, env=env)["notes"])
    shutil.rmtree(folder / "torch")
    put_torch(folder, "3.0.0")
    plan = launch.plan(*words, env=env)
    assert plan["store"] == "tcp" and "not been tested with torch 3.0.0" in plan["notes"][0]


def test_the_answer_is_remembered(launch):
    packages = make_venv("other")
    put_torch(packages, "2.9.1")
    (packages / "count.pth").write_text(
        "import sys; 'inventory' in str(sys.argv) and open('asked', 'a').write('x')"
    )
    words = "job.python=other/bin/python", "--", launch.write("t.py", "import torch")
    launch.plan(*words)
    asked = Path("asked").read_text()
    launch.plan(*words)
    assert Path("asked").read_text() == asked
