"""Finding and comparing runs, arguments, Hydra's flags, secrets and snapshots."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from harness import ROOT
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from launcher import command
from launcher.model.schema import Config, Program
from launcher.runs.redact import Redactor

ARGS = "job:\n  args: {a: True, b: FALSE, c: 'True', model: {lr: 1e-4, tag: x y}, sizes: [1, 2], d: null}"


def git(*commands):
    for each in commands:
        subprocess.run(
            ["git", "-c", "user.name=t", "-c", "user.email=t@t", *each.split()],
            check=True,
            capture_output=True,
        )


def listed(launch, *words):
    return json.loads(launch.cli("runs", "--json", *words).out)["runs"]


@pytest.mark.parametrize(
    ("style", "words"),
    [
        ("space", "--a|--c|True|--model.lr|1e-4|--model.tag|x y|--sizes|1|2"),
        (
            "equals",
            "--a=True|--b=False|--c=True|--model.lr=1e-4|--model.tag=x y|--sizes=[1,2]|--e=False",
        ),
        ("hydra", "a=true|b=false|c=True|model.lr=1e-4|model.tag='x y'|sizes=[1,2]|d=null|e=false"),
    ],
)
def test_the_styles_of_arguments(launch, style, words):
    plan = launch.plan(
        launch.write("job.yaml", ARGS),
        f"job.arg_style={style}",
        "job.args.e=False",
        "job.env.E=False",
        "--",
        "prog",
    )
    assert (
        plan["ranks"][0]["command"][1:] == words.split("|")
        and plan["ranks"][0]["env"]["E"] == "False"
    )


@given(st.text("a ,='\"\\[]{}():é", max_size=8))
def test_hydra_reads_text_as_it_was_given(text):
    _, word = command.assemble(Program(command=["prog"], args={"+x.y": text}, arg_style="hydra"))
    assert OverridesParser.create().parse_overrides([word])[0].value() == text


def test_runs_are_listed_and_one_that_is_damaged_breaks_nothing(launch):
    git("init -q")
    launch.cli("job.args.lr=0.1", "--", "python", launch.write("train.py", "1 / 0"), code=1)
    launch.cli("--", "env", "sh", launch.write("eval.sh", ""))
    assert not subprocess.run(["git", "status", "-s", "runs"], capture_output=True).stdout
    shutil.copytree(ROOT / "tests/data/format-1", "runs/old")
    for name, text in (
        ("empty", ""),
        ("odd", '{"format": 1, "created": []}'),
        ("new", '{"format": 9}'),
    ):
        launch.write(f"runs/{name}/run.json", text)
    found = listed(launch)
    assert [run["state"] for run in found] == ["succeeded", "failed", "failed", *["damaged"] * 3]
    assert found[0]["run_dir"].startswith("runs/eval-") and found[1]["overrides"] == [
        "job.args.lr=0.1"
    ]
    assert "eval-" in launch.cli("status").out and "already ended" in launch.cli("cancel").out
    (line,) = launch.cli(
        "runs", "--state=failed", "--match", "lr=0.1", "--since=1h"
    ).out.splitlines()[1:]
    assert line.startswith("runs/train-") and "ZeroDivisionError" in line
    assert len(listed(launch, "-n", "1")) == 1 and "It takes seconds" in launch.refuses(
        "runs", "--since=soon"
    )


def test_clean_says_what_it_removes_and_spares_what_runs(launch):
    launch.cli("--multirun", "job.env.N=1,2", "--", "true")
    launch.write("runs/mine/events.out", "of another program")
    launch.write("runs/damaged/run.json", "")
    hold = ["--", "sh", "-c", "echo up; until [ -e go ]; do sleep .05; done"]
    running = launch.spawn([launch.command, *hold]).until("up")
    assert "nothing to remove" in launch.cli("clean", "--yes").out
    asked = launch.cli("clean", "--older-than=0").out
    assert "2 runs, " in asked and "kB in all" in asked and "Nothing was removed" in asked
    assert "Removed 1 of 1" in launch.cli("clean", "--keep=1", "--yes").out
    launch.cli("clean", "--older-than=0", "-y")
    assert sorted(path.name[:3] for path in Path("runs").glob("[!.]*")) == ["dam", "min", "sh-"]
    launch.write("go", "")
    running.wait(0)


def test_diff_shows_config_code_and_versions(launch):
    launch.write("t.py", "import helper")
    launch.write("helper.py", "SIZE = 1\n")
    git("init -q", "add t.py helper.py", "commit -qm one")
    launch.write("lib/tool-1.0.dist-info/METADATA", "")
    first = launch("job.args.lr=1", "--", "t.py", env={"PYTHONPATH": "lib"})
    launch.write("helper.py", "SIZE = 2\n")
    git("commit -qam two")
    launch.write("t.py", "import helper  # not committed")
    os.rename("lib/tool-1.0.dist-info", "lib/tool-2.0.dist-info")
    second = launch("job.args.lr=2", "--", "t.py", env={"PYTHONPATH": "lib"})
    shown = launch.cli("diff", first.dir, second.dir).out
    for line in (
        "job.args.lr: 1 -> 2",
        "commit: ",
        "-SIZE = 1",
        "+SIZE = 2",
        "+import helper  # not",
        "tool: 1.0 -> 2.0",
    ):
        assert line in shown
    assert launch.cli("diff", first.dir, first.dir).out.count("the same") == 3
    assert "not recorded" in launch.cli("diff", first.dir, ROOT / "tests/data/format-1").out


def test_a_secret_that_was_withheld_is_asked_for_again(launch):
    launch.write(
        "t.py", "import sys; print(*sys.argv[1:]); raise OSError('no connection for input_ids')"
    )
    words = [
        "job.args.label_key=input_ids",
        "job.args.api_key=hunter",
        "job.env.DB_PASSWORD=connection",
    ]
    run = launch(*words, "--", "t.py", code=1)
    assert run.cause["error"] == "OSError: no connection for input_ids"
    assert not [path for path in run.dir.rglob("*.[jy]*") if "hunter" in path.read_text()]
    assert "needs the variable DB_PASSWORD" in launch.refuses("resume", run.dir)
    env = {"DB_PASSWORD": "connection"}
    for again in (["resume", run.dir], [run.dir / "config.yaml"]):
        assert "Give it again, as job.args.api_key=VALUE" in launch.refuses(*again, env=env)
    resumed = launch.cli("resume", run.dir, "job.args.api_key=other", env=env, code=1)
    assert "--label_key input_ids --api_key other" in resumed.out


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("label_key", "input_ids", False), ("LABEL_KEY", "input_ids", False), ("image_key", "observation.images.cam0", False),
        ("eos_token", "<|endoftext|>", False), ("AUTH_MODE", "kerberos", False), ("use_auth_token", "true", False),
        ("hub_token", "hf_abcdefgh", True), ("wandb.key", "0123456789abcdef0123", True), ("openai-api-key", "x-y", True),
        ("AWS_SECRET_ACCESS_KEY", "abc/def", True), ("MY_KEY", "typed-secret-2", True),
    ],
)  # fmt: skip
def test_what_is_a_secret(name, value, is_secret):
    assert (
        Redactor(Config(job=Program(args={name: value})))([f"--{name}", value])[1] != value
    ) == is_secret


FINDER = """
import importlib.util, sys
MAPPING = {{"demo": "{}"}}
class Finder:
    def find_spec(name, *rest):
        if name in MAPPING: return importlib.util.spec_from_file_location(name, MAPPING[name] + "/__init__.py")
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize(("install", "warm"), [("path", "true"), ("finder", "false")])
def test_a_snapshot_is_what_runs_with_an_editable_install(launch, install, warm):
    launch.write("src/demo/__init__.py", "TEXT = 'as submitted'")
    launch.write(
        "t.py",
        "import os\nos.system('echo TEXT=0 >' + os.environ['FILE'])\nimport demo\nprint(demo.TEXT)",
    )
    launch.write(".gitignore", "env\n.console*")
    git("init -q")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    (site,) = Path("env").glob("lib/*/site-packages")
    (site / "__editable___demo_finder.py").write_text(FINDER.format(launch.folder / "src/demo"))
    (site / "demo.pth").write_text(
        str(launch.folder / "src") if install == "path" else "import __editable___demo_finder"
    )
    words = [
        "job.snapshot=true",
        "job.python=env",
        f"job.warm_start={warm}",
        f"job.env.FILE={launch.folder}/src/demo/__init__.py",
    ]
    run = launch(*words, "--", "t.py")
    assert run.log() == "as submitted\n" and "from the checkout" not in run.err
    assert "as submitted" in launch.cli("resume", run.dir).out
    launch.write("t.py", f"import sys; sys.path.insert(0, '{launch.folder}/src'); import demo")
    assert "was imported from the checkout" in launch(*words, "--", "t.py").err


def test_hydras_flags(launch):
    launch.write(
        "conf/config.yaml",
        "defaults:\n  - topology: small\n  - backend: lab\n  - _self_\njob: {command: train.py}",
    )
    launch.write("conf/long.yaml", "timeouts: {job: 2h}")
    launch.write("conf/topology/small.yaml", "processes_per_node: 2")
    launch.write("conf/topology/big.yaml", "processes_per_node: 8")
    launch.write("conf/backend/lab.yaml", "name: slurm\npartition: gpu")
    launch.write("more/recipe/patient.yaml", "timeouts: {hang: 1h}")

    def shown(*words):
        return yaml.safe_load(launch.cli(*words, "--cfg", "job").out)

    whole = shown("--config-path", "conf")
    assert whole["topology"]["processes_per_node"] == 2 and whole["backend"] == {
        "name": "slurm",
        "partition": "gpu",
    }
    assert shown("-cp", "conf", "topology=big", "-p", "topology")["processes_per_node"] == 8
    limits = shown("--config-name=long", "-cp", "conf", "--config-dir", "more", "+recipe=patient")[
        "timeouts"
    ]
    assert (limits["job"], limits["hang"]) == (7200, 3600) and shown("-cn", "long")["timeouts"][
        "job"
    ] == 7200
    assert (
        shown("-cd", "conf", "backend=lab", "backend.partition=cpu")["backend"]["partition"]
        == "cpu"
    )
    assert "there is no short.yaml in conf" in launch.refuses("-cp", "conf", "-cn", "short")
    assert "Use --cfg job" in launch.refuses("--cfg", "hydra") and not Path("runs").exists()


def test_a_working_directory_that_has_been_removed(launch):
    script = f"mkdir gone; cd gone; rmdir ../gone; exec {launch.command} -- true"
    assert launch.spawn(["sh", "-c", script]).wait(2).err.endswith("`cd` to one that exists.\n")
