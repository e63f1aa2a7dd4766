"""Credentials, the home folder and variables stay on the client, unless the user says otherwise."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest
from stand_in_ssh import Project

from launcher.model.schema import Program
from launcher.shipping import code
from launcher.shipping.credentials import looks_like_a_credential

pytestmark = pytest.mark.thorough

TOKEN = "hf_MadeUp123456789abcdefgh"


@pytest.fixture
def project(launch):
    return Project(launch)


def archive_of(cwd, script="t.py", **keys):
    """Its members, by their path from `cwd`."""
    code.look_afresh()
    shipment = code.choose(Program(command=[script], cwd=str(cwd), **keys), 1)
    with tarfile.open(fileobj=io.BytesIO(code.archive(shipment))) as tar:
        return {os.path.relpath(f"/{member.name}", cwd): member for member in tar}


def sent(*args, **keys):
    members = archive_of(*args, **keys).items()
    return {name for name, member in members if not member.isdir() and "ignore" not in name}


def files_with(text, folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return [path for path in files if text.encode() in path.read_bytes()]


def test_which_names_look_like_credentials():
    yes = """.env~ #.env# a.pem.bak
        .env .env.local prod.env .netrc .ssh/config a/.aws/credentials id_ed25519 tls.key a.pem
        secrets.yaml client_secret_1.json hf_token.txt token .git-credentials secrets/db kaggle.json"""
    no = """.env.example id_rsa.pub tokenizer.json tokens.txt special_tokens_map.json secrets.py
        id_to_token.json env.yaml keys.txt .docker/Dockerfile train.py secrets/__init__.py"""
    assert [name for name in yes.split() if not looks_like_a_credential(Path(name))] == []
    assert [name for name in no.split() if looks_like_a_credential(Path(name))] == []


def test_a_credential_is_sent_only_if_git_tracks_it_or_the_user_lists_it(project):
    project.ignore(".env")
    for name in ("t.py", ".env", "tests/fixture.pem", "conf/secrets.yaml", "a.key", "b.key"):
        project.write(name, "")
    project.write("gcp-1a2b.json", '{"private_key": "-----BEGIN PRIVATE KEY-----\\nmade up"}')
    project.git("add", "tests")
    project.write(".launchignore", "!conf/\n!*.json\n")
    assert sent(project.folder) == {"t.py", "tests/fixture.pem"}
    said = project.remotely("--", "t.py").err
    assert "credentials: .env, a.key, b.key, gcp-1a2b.json, conf/secrets.yaml." in said
    project.write(".launchignore", "!.env\n")
    assert sent(project.folder, send=["a.key"]) == {"t.py", "tests/fixture.pem", ".env", "a.key"}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("!*.so", {"src/a.py", "src/a.so", "notes.md"}),
        ("!data/", {"src/a.py", "notes.md", "data/small.txt", "data/large.txt"}),
        ("!data/small.txt", {"src/a.py", "notes.md", "data/small.txt"}),
        ("/*\n!src/", {"src/a.py"}),
        ("*\n!*.py", {"src/a.py"}),
    ],
)
def test_what_a_negated_line_of_launchignore_sends(project, lines, expected):
    project.ignore("data/", "*.so")
    for name in ("t.py", "src/a.py", "src/a.so", "notes.md", "data/small.txt", "data/large.txt"):
        project.write(name, "")
    project.write("data/.env", "")
    project.write(".launchignore", lines)
    assert sent(project.folder) == {"t.py", *expected}


def test_a_link_brings_no_credential_from_outside(launch, project, monkeypatch):
    monkeypatch.setenv("HOME", str(launch.folder / "home"))
    for name in ("home/.ssh/id_rsa", "home/.config/tool/login.yml", "keys/a.pem", "keys/a.txt"):
        (project.folder / f"link{len(name)}{name[-1]}").symlink_to(f"../{launch.write(name, '')}")
    (project.folder / "folder").symlink_to("../home/.ssh")
    project.git("add", ".")
    members = archive_of(project.folder)
    assert {name for name, each in members.items() if each.isfile()} == {".gitignore", "link10t"}
    assert members["folder"].issym()


@pytest.mark.parametrize("place", ["home", "above_home", "home_in_git"])
def test_the_home_folder_is_never_sent_as_a_project(launch, project, monkeypatch, place):
    top = launch.folder / "users"
    home = top / "me" if place == "above_home" else top
    monkeypatch.setenv("HOME", str(home))
    for name in (top / "t.py", top / "helper.py", home / "diary.txt", home / "lab/u.py"):
        launch.write(name, "import helper")
    if place == "home_in_git":
        subprocess.run(["git", "init", "-q", top], check=True)
    assert sent(top) == {"t.py"} and sent(home / "lab", "u.py") == {"u.py"}
    words = [*project.host, f"job.cwd={top}"]
    run = project(*words, "--", "t.py", code=1)
    assert "holds your home folder" in run.err and "job.send" in run.cause["advice"]
    project(*words, "job.send=[helper.py]", "--", "t.py")
    assert "holds your home folder" in project.refuses(*words, "job.send=[~/]", "--", "t.py")
    assert "no such file" in project.refuses(*words, "job.send=[typo]", "--", "t.py")


@pytest.mark.parametrize("folder", ["src", "scratch"])
def test_the_rules_of_the_scripts_own_checkout_apply(launch, project, folder):
    project.ignore("local.yaml", "scratch/")
    project.write(".launchignore", "*.md")
    for name in ("t.py", "helper.py", "local.yaml", "notes.md"):
        project.write(f"{folder}/{name}", "")
    (elsewhere := launch.folder / "elsewhere").mkdir()
    names = sent(elsewhere, f"../project/{folder}/t.py")
    assert {os.path.basename(name) for name in names} == {"t.py", "helper.py"}


def test_folders_keep_their_modes_and_empty_ones_are_made(project):
    project.write("private/a.txt", "")
    (project.folder / "private").chmod(0o700)
    (project.folder / "out").mkdir(0o750)
    assert project.remotely("--", "stat", "-c%a", "private", "out").log() == "700\n750\n"


def test_nobody_else_can_look_into_our_folders_on_a_host(project):
    project.remotely("--", "true", umask=0o022)
    folder = project.homes / "a/.launch"
    assert [each.stat().st_mode & 0o777 for each in (folder, *folder.glob("runs/*"))] == [0o700] * 2


def test_a_limit_on_the_code_that_defeats_the_job_is_named(project):
    said = project.refuses(*project.host, "backend.max_code_mb=-1", "--", "true")
    assert "or 0 to send no code" in said
    words = ["backend.max_code_mb=0", "job.send=[.gitignore]", "--", "true"]
    assert "job.send has no effect" in project.cli("plan", *project.host, *words).out


def test_forwarded_variables_arrive_afresh_and_are_stored_nowhere(launch, project):
    source = """
        import os
        print(os.environ["HF_TOKEN"][::-1], os.environ["HF_PLAIN"][::-1], os.environ.get("OTHER"))
        print(os.environ["HOME"])
    """
    env = {"HF_TOKEN": TOKEN, "HF_PLAIN": "plain-value", "OTHER": "x"}
    words = ["job.forward_env=[HF_*,HO*]", "--", project.write("t.py", source)]
    run = project.remotely(*words, env=env)
    assert run.log() == f"{TOKEN[::-1]} eulav-nialp None\n{project.homes}/a\n"
    assert "not passed" not in run.err
    project.cli("resume", run.dir, env=env | {"HF_TOKEN": "second-value"})
    assert run.log(attempt=1).startswith("eulav-dnoces ")
    for value in (TOKEN, "plain-value", "second-value"):
        assert not files_with(value, launch.folder)
        assert value not in project.cli("plan", *project.host, *words, env=env).out


def test_a_forwarded_secret_is_taken_out_of_the_verdict(project):
    project.write("t.py", "import os; raise ValueError(os.environ['MY_TOKEN'])")
    env = {"MY_TOKEN": "made-up-123456"}
    run = project.remotely("job.forward_env=[MY_*]", "--", "t.py", env=env, code=1)
    assert run.cause["error"] == "ValueError: <redacted>"


def test_a_well_known_variable_that_stays_behind_is_named_once_for_a_sweep(project):
    env = {"HF_TOKEN": TOKEN, "WANDB_API_KEY": "made-up"}
    sweep = ["--multirun", *project.host, "job.args.n=1,2", "--", "true"]
    said = project.cli(*sweep, env=env).err
    assert said.count("not passed to the ranks: HF_TOKEN, WANDB_API_KEY") == 1 and TOKEN not in said
    settled = ["job.env.HF_TOKEN=null", "backend.setup=['export WANDB_API_KEY=$(cat key)']"]
    for words in ([], [*project.host, *settled]):
        assert "not passed" not in project.cli("plan", *words, "--", "true", env=env).out


def test_mistakes_in_forward_env_are_named(project):
    assert "Values go in job.env" in project.refuses("job.forward_env=['A=b']", "--", "true")
    plan = project.cli("plan", *project.host, "job.forward_env=[TYPO]", "--", "true").out
    assert "in job.forward_env, but not set here: TYPO" in plan


def test_slurm_is_given_the_forwarded_names_where_it_would_export_nothing(launch):
    words = ["backend=slurm", "backend.sbatch.export=NONE", "job.forward_env=[MY_*]", "--", "true"]
    request = launch.plan(*words, env={"MY_TOKEN": TOKEN})["request"]
    assert "#SBATCH --export=MY_TOKEN\n" in request
