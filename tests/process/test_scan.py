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


@pytest.mark.parametrize(
    "program",
    [
        "def main():\n    os.environ['MODE'] = 'fast'\n    import reads\n    print(reads.SEEN)\nif __name__ == '__main__': sys.exit(main())",
        "def load(unused):\n    import reads\n    return reads\nmodule = load(1)\nprint(module.SEEN)",
        "from helpers import set_up as go\ngo()\nimport reads\nprint(reads.SEEN)",
        "def outer():\n    def inner(): import reads\n    inner()\nouter()",
    ],
    ids=["main", "a result", "from another file", "nested"],
)  # fmt: skip
@pytest.mark.quick_cases("main")
def test_preloading_follows_a_call_into_the_programs_own_function(launch, both, program):
    launch.write(f"{LIBRARY}/reads.py", READS)
    launch.write("helpers.py", "import os\nM = 'fast'\ndef set_up(): os.environ['MODE'] = M")
    launch.write("t.py", f"import os, sys\nM = 'slow'\n{program}")
    warm, _ = both(VOUCHED, "--", "t.py", ranks=1)
    assert "import reads" in warm.started["preloaded"], warm.started["stopped"]


@pytest.mark.parametrize(
    "head",
    [
        "def f(M): os.environ['MODE'] = M\nf('slow')",
        "def f():\n    if os.getenv('RANK'): return\n    os.environ['MODE'] = M\nf()",
        "def f():\n    os.environ['MODE'] = M\n    yield\nf()",
        "async def f(): os.environ['MODE'] = M\nf()",
        "@typing.no_type_check\ndef f(): os.environ['MODE'] = M\nf()",
        "def f(): os.environ['MODE'] = M\nif os.getenv('RANK'): f = int\nf()",
        "def f(): os.environ['MODE'] = M\nfrom others import *\nf()",
        "def f():\n    global M\n    M = 'slow'\nf()\nos.environ['MODE'] = M",
        "def f(_): pass\nf(os.environ.update(MODE=M))",
        "def f(): pass\nos.environ['MODE'] = f()",
        "def f(): f()\nf()",
        "def f(): pass\nsys.exit(f())",
        "def f():\n    job = os.environ['JOB']\n    os.environ['MODE'] = M\ntry: f()\nexcept KeyError: pass",
    ],
    ids=["a parameter", "an early return", "a generator", "a coroutine", "a decorator", "rebound", "import *", "global", "an argument", "a target", "recursion", "exit", "a caught error"],
)  # fmt: skip
@pytest.mark.quick_cases("a parameter", "rebound")
def test_preloading_stops_at_a_call_whose_effect_is_not_certain(launch, head):
    launch.write(f"{LIBRARY}/reads.py", READS)
    launch.write("others.py", "def f(): pass")
    launch.write("t.py", f"import os, sys, typing\nM = 'fast'\n{head}\nimport reads")
    plan = launch.plan(VOUCHED, "--", "t.py", env={"PYTHONPATH": LIBRARY})
    assert plan["preload"] == ["import os", "import sys", "import typing"]


def test_a_package_that_is_run_by_its_name_is_preloaded(launch, both):
    launch.write(f"{LIBRARY}/kit/__init__.py", "")
    launch.write(f"{LIBRARY}/kit/__main__.py", "print(__name__)")
    warm, _ = both("job.preload=[kit]", "--", "-m", "kit", ranks=1)
    assert "import kit" in warm.started["preloaded"], warm.started["stopped"]


def test_a_module_that_its_own_imports_import_runs_without_a_warning(launch, both):
    launch.write(f"{LIBRARY}/kit/__init__.py", "")
    launch.write(f"{LIBRARY}/kit/train.py", "import kit.model")
    launch.write(f"{LIBRARY}/kit/model.py", "import kit.train")
    warm, _ = both("job.preload=[kit]", "--", "-m", "kit.train", ranks=1)
    assert "imports the module that is to be run" in warm.started["stopped"]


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
    "renaming",
    [
        r"sys.argv[0] = re.sub(r'(-script\.pyw|\.exe)?$', '', sys.argv[0])",
        "sys.argv[0] = sys.argv[0].removesuffix('.exe')",
        "if sys.argv[0].endswith('.exe'): sys.argv[0] = sys.argv[0][:-4]",
    ],
    ids=["old pip", "pip", "uv"],
)
@pytest.mark.quick_cases("pip")
def test_preloading_goes_on_into_the_function_that_a_console_script_calls(launch, renaming):
    launch.write(f"{LIBRARY}/trainer.py", "def main(): import decimal")
    head = f"#!{sys.executable}\nimport re, sys\nfrom trainer import main"
    launch.write("train", f"{head}\nif __name__ == '__main__':\n {renaming}\n sys.exit(main())")
    assert "import decimal" in launch.plan("--", "./train", env={"PYTHONPATH": LIBRARY})["preload"]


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
