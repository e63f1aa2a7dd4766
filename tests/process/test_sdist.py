"""What a release does: an sdist, a wheel from that sdist, and an installation of that wheel."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from harness import ROOT

PACKAGE = ("launcher", "conf", "plugins", "recipes", "examples")
METADATA = ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE")


def python(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


@pytest.mark.thorough
def test_a_wheel_built_from_the_sdist_runs_a_job_and_a_recipe(launch, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # From a copy, because the checkout's egg-info may list files that a clean build would miss.
    for name in PACKAGE:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, f"source/{name}", symlinks=True, ignore=ignore)
    for name in METADATA:
        shutil.copy(ROOT / name, "source")
    python("-m", "build", "--no-isolation", "--outdir", "dist", "source")  # by way of the sdist
    (wheel,) = Path("dist").glob("*.whl")
    linked = {path.name for name in PACKAGE[1:4] for path in Path("source", name).rglob("*.*")}
    assert linked <= {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    shutil.rmtree("source")

    python("-m", "venv", "--without-pip", "fresh")
    python("-m", "pip", "--python", "fresh/bin/python", "install", "--no-compile", wheel)
    installed = launch.folder / "fresh/bin/launch"
    assert launch.spawn([installed, "+recipe=hello"]).wait(0).out.count("we count 10") == 4

    # Without PYTHONPATH, only the .pth file can load the observer.
    launch.write(
        "t.py", "import os, launcher\nprint('LAUNCH_OBSERVED' in os.environ, launcher.__file__)"
    )
    job = [installed, "--", "env", "-u", "PYTHONPATH", "fresh/bin/python", "t.py"]
    assert f"True {launch.folder}/fresh/" in launch.spawn(job).wait(0).out
