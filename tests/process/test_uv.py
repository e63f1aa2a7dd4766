"""Warm start behind `uv run`, against the real uv and without a network."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from launcher import command, uv_run
from launcher.model.schema import Program

UV = shutil.which("uv", path=f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")
pytestmark = pytest.mark.skipif(not UV, reason="uv is not installed")

PROJECT = '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = {}'
SHOW = """
import decimal, os, resource, sys, lib
def main():
    print(sys.executable, sys.argv, getattr(sys, "orig_argv", ""), sys.path, os.getcwd(), lib.VERSION)
    print(resource.getrlimit(resource.RLIMIT_NOFILE))
    for name, value in sorted(os.environ.items()):
        if not name.startswith(("LAUNCH_", "MASTER_PORT", "TORCH")):
            print(name, value)
if __name__ == "__main__":
    main()
"""


def make_wheel(name, version, files):
    info = f"{name}-{version}.dist-info"
    files = {path.replace("INFO", info): text for path, text in files.items()} | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(f"wheels/{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
        wheel.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in files))


@pytest.fixture(autouse=True)
def project(launch, monkeypatch):
    """It needs version 1 of `lib`, which has the console script `show`. It is not synced yet."""
    os.mkdir("wheels")
    for version in (1, 2):
        script = {"shown.py": SHOW, "INFO/entry_points.txt": "[console_scripts]\nshow=shown:main"}
        make_wheel("lib", version, {"lib.py": f"VERSION = {version}", **script})
    launch.write("pyproject.toml", PROJECT.format('["lib==1"]'))
    launch.write("uv.toml", f'no-index = true\nfind-links = ["{launch.folder}/wheels"]')
    launch.write("t.py", SHOW)
    for name in [name for name in os.environ if name.startswith(("UV_", "VIRTUAL_ENV"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_PYTHON", os.path.realpath(sys.executable))
    monkeypatch.setenv("UV_CONFIG_FILE", str(launch.folder / "uv.toml"))


def warm_and_cold(launch, *words, **options):
    """Returns the warm run. uv's own messages aside, it must print what the cold one does."""
    warm, cold = (
        launch(f"job.warm_start={how}", "run.id=same", *words, ranks=2, **options)
        for how in ("auto", "false")
    )
    warm.started = warm.events("ranks_started")[0]
    for rank in (0, 1):
        assert warm.log(rank) == cold.log(rank) != ""
    return warm


@pytest.mark.parametrize(
    "words",
    [
        "t.py",
        "python -u t.py",
        "-m t",
        "python3 -m t",
        "show",
        "--env-file .env -- t.py",
        "--directory=sub ../t.py",
        "other/t.py",
        "inline.py",
    ],
)
@pytest.mark.quick_cases("t.py", "inline.py")
def test_ranks_get_what_uv_would_give_each(launch, words):
    launch.write(".env", "FROM_FILE=yes")
    launch.write("sub/empty", "")
    launch.write("other/pyproject.toml", PROJECT.format('["lib==2"]'))
    launch.write("other/t.py", SHOW)
    launch.write("inline.py", f'# /// script\n# dependencies = ["lib==2"]\n# ///\n{SHOW}')
    few_files = ["sh", "-c", 'ulimit -Sn 512; exec "$@"', "sh"]  # uv raises the limit
    program = UV, "run", *words.split(), "--", "--help"
    warm = warm_and_cold(launch, "job.args.n=${rank}", "--", *program, before=few_files)
    assert "import decimal" in warm.started["preloaded"], warm.started["stopped"]
    assert "Installed 1 package" in warm.log(1, "stderr.log")


@pytest.mark.parametrize(
    ("words", "why"),
    [
        ("--with lib==2 version.py", "`uv run --with` gives each process a temporary environment"),
        ("--env-file .env version.py", "`uv run` sets SEED from a variable that differs between ranks"),
        ("--reinstall-package none version.py", "it is not known what `uv run --reinstall-package` does"),
        ("sh version.sh", "the command is not a plain Python script or module"),
    ],
    ids=["--with", "a .env that reads RANK", "an unknown option", "a shell script"],
)  # fmt: skip
@pytest.mark.quick_cases("a .env that reads RANK")
def test_ranks_start_cold_where_one_answer_from_uv_cannot_serve_all(launch, words, why):
    launch.write(".env", "SEED=1${RANK}")
    launch.write("version.py", "import lib, os\nprint(lib.VERSION, os.getenv('SEED'))")
    launch.write("version.sh", "python version.py")
    warm = warm_and_cold(launch, "--", UV, "run", *words.split())
    assert not warm.started["warm"] and why in warm.started["stopped"]


@pytest.mark.slow
def test_a_temporary_environment_that_a_variable_asks_for_is_noticed(launch):
    launch.write("t.py", "import lib\nprint(lib.VERSION)")
    warm = warm_and_cold(launch, "--", UV, "run", "t.py", env={"UV_ISOLATED": "1"})
    assert "temporary environment" in warm.started["stopped"]


def test_a_restart_syncs_again_and_preloads_what_is_then_installed(launch):
    launch.write(
        "t.py",
        """
        import lib, pathlib
        print(lib.VERSION)
        file = pathlib.Path("pyproject.toml")
        file.write_text(file.read_text().replace("lib==1", "lib==2"))
        raise SystemExit(lib.VERSION == 1)
        """,
    )
    run = launch("job.preload=[lib]", "restart.max=1", "--", UV, "run", "t.py")
    assert (run.log(attempt=0), run.log(attempt=1)) == ("1\n", "2\n")
    assert "import lib" in run.events("ranks_started")[1]["preloaded"]


@pytest.mark.slow
def test_a_project_that_uv_has_to_build_is_built_as_ever(launch):
    make_wheel("mine", 1, {"built.py": ""})
    launch.write(
        "backend.py",
        """
        import os, shutil
        def build_editable(folder, *rest):
            return os.path.basename(shutil.copy("wheels/mine-1-py3-none-any.whl", folder))
        """,
    )
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    launch.write("pyproject.toml", f"{PROJECT.format('[]')}\n{system}")
    launch.write("t.py", "import built\nopen('ran', 'a').write('x')")
    run = launch("--", UV, "run", "t.py", ranks=2)
    assert run.events("ranks_started")[0]["warm"] and Path("ran").read_text() == "xx"


@pytest.mark.slow
def test_an_error_of_uvs_is_shown_once_with_its_exit_code(launch):
    launch.write("pyproject.toml", PROJECT.format('["lib==3"]'))
    plain = subprocess.run([UV, "run", "t.py"], capture_output=True)
    run = launch("--", UV, "run", "t.py", code=plain.returncode)
    assert plain.returncode and run.log(name="stderr.log").count("No solution found") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "code"), [("raise SystemExit(7)", 7), ("os.abort()", 128 + signal.SIGABRT)]
)
def test_the_job_exits_with_the_same_code_warm_and_cold(launch, ending, code):
    launch.write("t.py", f"import os\n{ending}")
    for how in ("true", "false"):
        launch(f"job.warm_start={how}", "--", UV, "run", "t.py", code=code)


@pytest.mark.slow
def test_a_signal_reaches_the_program(launch):
    launch.write(
        "t.py",
        """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        print("ready")
        while True: time.sleep(0.1)
        """,
    )
    run = launch.start("--", UV, "run", "t.py").until("ready\n")
    run.process.terminate()
    run.process.wait()
    assert run.log() == "ready\nsaved\n" and run.events("ranks_started")[0]["warm"]


def test_plan_syncs_nothing_and_takes_no_version_from_our_own_python(launch):
    plan = launch.plan("--", UV, "run", "t.py")
    assert "uv has not made the program's environment yet" in " ".join(plan["notes"])
    assert not os.path.exists(".venv") and not os.path.exists("uv.lock")
    subprocess.run([UV, "sync", "--quiet"], check=True)
    assert "import decimal" in launch.plan("--", UV, "run", "t.py")["preload"]
    assert command.ask_ranks_python(Program(command=[UV, "run", "t.py"]), "torch") is None


def test_we_agree_with_uv_on_which_options_take_a_value():
    manual = subprocess.run([UV, "run", "--help"], capture_output=True, text=True).stdout
    options = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)( <)?", manual, re.MULTILINE)
    assert options
    for short, long, value in options:
        assert not {short, long} & (uv_run.SWITCHES if value else uv_run.TAKE_A_VALUE)


def test_an_env_file_sets_what_we_would_set_by_default(launch):
    launch.write(".env", "PYTHONPATH=src\nOMP_NUM_THREADS=3")
    launch.write("src/mine.py", "import os\nprint(os.environ['OMP_NUM_THREADS'])")
    launch.write("t.py", "import mine")
    warm = warm_and_cold(launch, "--", UV, "run", "--env-file", ".env", "t.py")
    assert warm.started["warm"] and warm.log() == "3\n"


@pytest.mark.slow
def test_asking_uv_does_not_run_the_script_if_our_hook_is_shadowed(launch):
    subprocess.run([UV, "sync", "--quiet"], check=True)
    (packages,) = Path(".venv/lib").glob("*/site-packages")
    launch.write("first/sitecustomize.py", "")
    (packages / "first.pth").write_text(f"import sys; sys.path.insert(0, '{launch.folder}/first')")
    launch.write("t.py", "open('ran', 'a').write('x')")
    launch("--", UV, "run", "t.py", ranks=1)
    assert Path("ran").read_text() == "x"


@pytest.mark.slow
def test_a_folder_is_run_where_uv_prefers_it_to_a_program_on_the_path(launch):
    launch.write("tool/__main__.py", "print('the package')")
    launch.write("bin/tool", f"#!{sys.executable}\nprint('the program')")
    env = {"PATH": f"{launch.folder}/bin:{os.environ['PATH']}"}
    assert warm_and_cold(launch, "--", UV, "run", "tool", env=env).log() == "the package\n"
