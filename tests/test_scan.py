"""How far into a program warm start can read, and that what it reads past changes nothing."""

import subprocess
import sys

import pytest
from harness import LIBRARY

READS = "import os, sys\nSEEN = os.environ.get('MODE'), [p for p in sys.path if p.endswith('src')]"
VOUCHED = "job.preload=[reads]"


@pytest.mark.parametrize(
    "head",
    [
        "os.environ['MODE'] = 'fast'",
        "os.environ.setdefault('MODE', 'fast'); os.environ.setdefault('MODE', 'slow')",
        "MODE = 'fast'\nos.environ.update({'MODE': MODE}, OTHER='1')",
        "import setup_env",
        "sys.path.insert(0, os.path.join(os.path.dirname(os.path.abspath(__file__)), 'src'))",
        "from pathlib import Path\nsys.path.append(str(Path(__file__).resolve().parent / 'src'))",
        "from importlib.metadata import PackageNotFoundError, version\ntry: __version__ = version('mine')\nexcept PackageNotFoundError: __version__ = 'unknown'",
        "try: import absent\nexcept ImportError: absent = None",
        "if sys.version_info >= (3,): import json\nelse: import absent",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING: import absent",
        "import logging, dataclasses\nlog = logging.getLogger(__name__)\n@dataclasses.dataclass\nclass Options: lr: float = 0.1",
    ],
    ids=lambda head: head[:28],
)
def test_preloading_goes_on_past_what_can_be_foreseen(launch, both, head):
    launch.write(f"{LIBRARY}/reads.py", READS)
    launch.write("setup_env.py", "from os import environ\nenviron['MODE'] = 'fast'")
    launch.write(
        "t.py",
        f"import os, sys\nBEFORE = os.getenv('MODE'), len(sys.path)\n{head}\nimport reads\nprint(BEFORE, reads.SEEN, sys.path)",
    )
    warm, _ = both(VOUCHED, "--", "t.py", ranks=1)
    assert "import reads" in warm.started["preloaded"], warm.started["stopped"]


@pytest.mark.parametrize(
    "head",
    [
        "os.environ['MODE'] = os.environ['RANK']",
        "os.environ['MODE'] = open('mode').read()",
        "if os.getenv('RANK') == '1': os.environ['MODE'] = 'fast'",
        "for name in ['MODE']: os.environ[name] = 'fast'",
        "(lambda: os.environ.update(MODE='fast'))()",
        "os.chdir('/')",
        "sys.path.insert(0, os.environ['RANK'] + 'src')",
    ],
    ids=lambda head: head[:28],
)
def test_and_stops_at_what_cannot(launch, both, head):
    launch.write(f"{LIBRARY}/reads.py", READS)
    launch.write("mode", "slow")
    launch.write("t.py", f"import os, sys\n{head}\nimport reads\nprint(reads.SEEN)")
    warm, _ = both(VOUCHED, "--", "t.py")
    assert warm.started["stopped"] == "t.py:2 could affect later imports"


def test_a_constant_gives_way_to_the_ranks_own_variable_only_if_the_script_says_so(launch, both):
    launch.write(f"{LIBRARY}/reads.py", READS)
    for statement in ("os.environ.setdefault('MODE', 'fast')", "os.environ['MODE'] = 'fast'"):
        launch.write(
            "t.py",
            f"import os\nWAS = os.getenv('MODE')\n{statement}\nimport reads\nprint(WAS, reads.SEEN)",
        )
        assert both(VOUCHED, "job.env.MODE=${rank}", "--", "t.py")[0].log(1).startswith("1 ")


def test_the_users_folder_is_not_the_package_of_that_name(launch, both):
    launch.write("datasets/__init__.py", "import os\nPID = os.getpid()")
    launch.write("t.py", "import os, datasets\nprint(datasets.PID == os.getpid())")
    assert both("--", "t.py")[0].log() == "True\n"


@pytest.mark.parametrize("editable", [False, True])
@pytest.mark.quick_cases("True")
def test_a_console_script(launch, both, editable):
    """An editable package that is not in a `src` folder is found through an import hook."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    launch.write(
        "source/pyproject.toml",
        """
        [project]
        name = "trainer"
        version = "1"
        scripts.train = "trainer.cli:main"
        """,
    )
    launch.write(
        "source/trainer/__init__.py",
        "from importlib.metadata import version\n__version__ = version('trainer')",
    )
    launch.write(
        "source/trainer/cli.py",
        """
        import decimal, os, sys
        PID = os.getpid()
        def main(): print(PID == os.getpid(), sys.argv, sys.path, sys.prefix)
        """,
    )
    pip = [sys.executable, "-m", "pip"]
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--prefix=venv"]
    subprocess.run([*pip, "install", *options, *["-e"] * editable, "./source"], check=True)
    script = launch.folder / "venv/bin/train"
    body = script.read_text().partition("\n")[2]
    script.write_text(f"#!{launch.folder}/venv/bin/python\n{body}")
    path = {"PATH": f"{script.parent}:/usr/bin:/bin"}
    warm, _ = both("--", "train", "--fast", env=path)
    assert "import decimal" in warm.started["preloaded"] and warm.log().startswith("True")


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfimport decimal\r\nprint('caf\xc3\xa9')\r\n",
        b"# coding: latin-1\nimport decimal\nprint('caf\xe9')",
    ],
    ids=["BOM and CRLF", "latin-1"],
)
def test_a_script_as_people_save_it(launch, both, content):
    (launch.folder / "t.py").write_bytes(content)
    warm, _ = both("--", "t.py", ranks=1)
    assert warm.started["preloaded"] == ["import decimal"] and warm.log() == "café\n"
