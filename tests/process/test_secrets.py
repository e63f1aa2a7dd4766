"""Secrets stay out of the run directory, and come back when a run is resumed or run again."""

import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from launcher.runs.redact import Redactor

SECRET = "hf_MadeUp123456789abcdefgh"
ECHO = "import os, sys; print(*sys.argv[1:], os.environ.get('HF_TOKEN'))"
SSH = ["backend=ssh", "backend.hosts=[never-contacted]"]
KUBERNETES = ["backend=kubernetes", "backend.image=none"]


def files_with(text, folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".log"]
    return [path.name for path in files if text.encode() in path.read_bytes()]


def write_defaults(launch, defaults):
    launch.write("config/launch/defaults.yaml", yaml.safe_dump(defaults))


def stored(launch, *words):
    """The config as a run directory would keep it. Nothing is started."""
    return "# format: 1\n" + launch.cli("--cfg", "job", *words).out


@pytest.mark.parametrize(
    "command",
    [
        ["t.py", "--hf-token", SECRET, "--api_key=hunter", "--password", "sesame"],
        ["env", f"HF_TOKEN={SECRET}", "DB_PASSWORD=hunter", "true", "model.api_key=sesame"],
        ["sh", "-c", f"HF_TOKEN='{SECRET}' true --api-key \"hunter\" --password=sesame; true"],
    ],
    ids=["flags", "assignments", "shell_line"],
)
def test_secrets_in_the_command_are_in_no_file_of_the_run(launch, command):
    launch.write("t.py", "import sys; raise OSError(sys.argv)")
    run = launch("--", *command, code=None)
    shown = launch.cli("plan", "--", *command).out
    for secret in (SECRET, "hunter", "sesame"):
        assert set(files_with(secret, run.dir)) <= {"error.json"} and secret not in shown


@pytest.mark.parametrize(
    "words",
    [
        [*SSH, f"backend.setup=['export HF_TOKEN={SECRET}', 'export DB_PASSWORD=\"hunter\"']"],
        [*KUBERNETES, f"backend.setup=['hf auth login --token {SECRET}; PASSWORD=hunter db']"],
        [
            *KUBERNETES,
            "backend.patch.spec.containers=[{name: job, env: "
            f"[{{name: HF_TOKEN, value: {SECRET}}}, {{name: DB_PASSWORD, value: hunter}}]}}]",
        ],
    ],
    ids=["ssh_setup", "kubernetes_setup", "kubernetes_patch"],
)
def test_secrets_in_a_backends_keys_are_in_neither_the_config_nor_the_plan(launch, words):
    words = [*words, "--", launch.write("t.py", "")]
    shown = stored(launch, *words) + launch.cli("plan", *words).out
    assert "HF_TOKEN" in shown or "--token" in shown
    assert SECRET not in shown and "hunter" not in shown


def test_what_only_resembles_a_secret_is_kept(launch):
    setup = [
        "export TOKEN=$(cat file)",
        "export HF_TOKEN=$HF_TOKEN",
        'export API_KEY="${OTHER_KEY}" PASSWORD=`pass show db`',
        "export GOOGLE_APPLICATION_CREDENTIALS=/only/on/the/node/service-account",
        "export HF_TOKEN_PATH=~/tokens/team1 TOKENIZERS_PARALLELISM=false",
        "git clone https://oauth2:$TOKEN@example.org/code",
        "python -c 'login(user, token=token)'",
    ]
    command = shlex.split(
        "true --max-tokens 100 --max-token 100 --eos_token '</s>' --pad-token '<pad>' --key name "
        "--use-auth-token data --token --verbose --credentials creds.json --api-key '$KEY' "
        "sort_key=length --eos_token"
    )
    volume = {"name": "hf-token", "secret": {"secretName": "hf-token"}}
    backend = {"name": "kubernetes", "image": "none", "patch": {"spec": {"volumes": [volume]}}}
    backend["setup"] = [line.replace("${", "\\${") for line in setup]
    launch.write("job.yaml", yaml.safe_dump({"backend": backend}))
    config = yaml.safe_load(stored(launch, "job.yaml", "--", *command))
    assert config["job"]["command"] == command
    assert {key: config["backend"][key] for key in backend} == backend


def test_the_refusal_of_a_withheld_command_spells_out_a_command_that_works(launch):
    launch.write("t.py", ECHO)
    run = launch("--", "t.py", "--api-key", SECRET, "--note", "two words")
    for again in (["resume", run.dir], [run.dir / "config.yaml"]):
        advice = launch.refuses(*again).strip().rpartition("\n")[2]
        assert advice.strip().startswith("-- ")
        words = shlex.split(advice.replace("VALUE", "another"))
        assert "--api-key another --note two words" in launch.cli(*again, *words).out


@pytest.mark.parametrize(
    "backend",
    [
        {"setup": ["module load a,b", f"hf auth login --token '{SECRET}'"]},
        {"patch": {"spec": {"containers": [{"name": "job", "args": ["--token", SECRET]}]}}},
        {"patch": {"metadata": {"annotations": {"example.org/token": SECRET}}}},
    ],
    ids=["setup", "list_in_a_patch", "name_with_dots_in_a_patch"],
)
def test_the_refusal_of_a_withheld_backend_key_spells_out_an_override_that_works(launch, backend):
    launch.write("job.yaml", yaml.safe_dump({"backend": backend}))
    first = stored(launch, "job.yaml", *KUBERNETES, "--", "true")
    launch.write("stored.yaml", first)
    advice = launch.refuses("plan", "stored.yaml").strip().rpartition("\n")[2]
    assert stored(launch, "stored.yaml", *shlex.split(advice.replace("VALUE", SECRET))) == first


def test_the_refusal_shows_no_secret_that_the_environment_has_supplied(launch):
    run = launch("--", "env", f"HF_TOKEN={SECRET}", "true", "--password", "hunter")
    assert "needs the variable HF_TOKEN" in launch.refuses("resume", run.dir)
    message = launch.refuses("resume", run.dir, env={"HF_TOKEN": SECRET})
    assert "${oc.env:HF_TOKEN}" in message and SECRET not in message


def test_a_post_has_the_keys_that_slack_and_discord_show(launch, webhook):
    url, posts = webhook
    launch.write("t.py", "raise ValueError('@everyone <b>' * 300)")
    launch(f"notify.webhook={url}", "--", "t.py", code=1)
    (post,) = posts
    assert "@everyone &lt;b&gt;" in post["text"]
    assert "@everyone <b>" in post["content"] and len(post["content"]) <= 2000
    assert post["allowed_mentions"] == {"parse": []}


@pytest.mark.thorough
def test_resume_and_rerun_take_withheld_values_from_the_users_defaults(launch, webhook):
    url, posts = webhook
    job = {"env": {"HF_TOKEN": SECRET}, "args": {"api_key": "hunter", "lr": 1}}
    job["wrapper"] = "env DB_PASSWORD=sesame"
    write_defaults(launch, {"notify": {"webhook": url}, "job": job})
    run = launch("--", launch.write("t.py", ECHO))
    job["args"]["lr"] = 2  # which was stored, and so stays as it was
    write_defaults(launch, {"notify": {"webhook": url}, "job": job})
    for again in (["resume", run.dir], [run.dir / "config.yaml"]):
        assert f"--api_key hunter --lr 1 {SECRET}" in launch.cli(*again).out
    assert len(posts) == 3
    assert not files_with(SECRET, run.dir) and not files_with("T0K3N", run.dir)
    assert "--api_key typed" in launch.cli("resume", run.dir, "job.args.api_key=typed").out


@pytest.mark.thorough
def test_a_resumed_sweep_takes_withheld_values_from_the_users_defaults(launch):
    write_defaults(launch, {"job": {"args": {"api_key": SECRET}}})
    launch.write("t.py", f"{ECHO}; sys.exit(not os.path.exists('fixed'))")
    launch.cli("--multirun", "job.args.lr=1,2", "--", "t.py", code=1)
    launch.write("fixed", "")
    assert launch.cli("resume").out.count(SECRET) == 2


def test_defaults_supply_only_the_line_of_a_list_that_was_withheld(launch):
    line = f"true --token {SECRET}"
    launch.write("first.yaml", yaml.safe_dump({"backend": {"setup": ["true first", line]}}))
    first = stored(launch, "first.yaml", *SSH, "--", "true")
    launch.write("stored.yaml", first)
    write_defaults(launch, {"backend": {"setup": ["true --password other", line]}})
    assert stored(launch, "stored.yaml") == first
    write_defaults(launch, {"backend": {"setup": ["true --password other"]}})
    assert "backend.setup has a secret" in launch.refuses("plan", "stored.yaml")


def test_a_variable_that_a_job_file_asks_for_outranks_the_users_defaults(launch):
    write_defaults(launch, {"job": {"env": {"HF_TOKEN": SECRET}}})
    launch.write("job.yaml", "job: {env: {HF_TOKEN: '${oc.env:MINE}'}}")
    run = launch("job.yaml", "--", launch.write("t.py", ECHO), env={"MINE": "mine"})
    assert run.log() == "mine\n"


def test_keys_that_are_written_in_a_source_file_are_taken_out_of_its_text():
    text = f'api_key: 0123abcd4567efgh8901ijkl\nlogin(token="{SECRET}")\ntoken = tokens[0]\n'
    assert Redactor().text(text) == (
        'api_key: <redacted>\nlogin(token="<redacted>")\ntoken = tokens[0]\n'
    )


SHAPES = [
    SECRET,
    "sk-proj-MadeUp987654321zyxwvu_ab",
    "ghp_MadeUp123456789abcdefghijklmnopqrst",
    "AKIAMADEUP0123456789",
]
KEY = "0123456789abcdef0123456789abcdef01234567"
"""It could be a commit, so only what stands before it tells."""


def readable_by_others(text, folder):
    """Logs and error.json have what the program itself printed."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    files = [path for path in files if not path.is_symlink()]
    files = [path for path in files if path.suffix != ".log" and path.name != "error.json"]
    return [p for p in files if p.stat().st_mode & 0o044 and text.encode() in p.read_bytes()]


@pytest.mark.parametrize("backend", [SSH, KUBERNETES, ["backend=slurm"]], ids=lambda b: b[0])
def test_a_token_is_known_by_its_shape_or_by_what_precedes_it(launch, backend):
    setup = f"['git clone https://{SHAPES[2]}@example.org/a', 'wandb login {KEY}']"
    words = [*backend, f"backend.setup={setup}", f"job.env.PLAIN={SHAPES[3]}"]
    if backend is KUBERNETES:
        words.append(f"backend.patch.metadata.annotations.note={SHAPES[1]}")
    words += ["--", "true", SHAPES[0], "-H", "Authorization: Bearer made-up-bearer"]
    shown = stored(launch, *words) + launch.cli("plan", *words).out
    shown += launch.cli("plan", "--json", *words).out
    assert [each for each in (*SHAPES, KEY, "made-up-bearer") if each in shown] == []


def test_a_token_with_no_name_is_in_no_file_of_a_sweep(launch):
    command = ["true", *SHAPES, "wandb", "login", KEY]
    launch.cli("--multirun", f"job.args.n=1,{SHAPES[0]}", "--", *command)
    assert [files_with(each, "runs") for each in (*SHAPES, KEY)] == [[]] * 5


def test_a_key_in_an_uncommitted_file_is_in_nothing_that_others_can_read(launch):
    subprocess.run(["git", "init", "-q"], check=True)
    launch.write(".gitignore", ".console*\nrun*/\n")
    launch.write("t.py", f"login(api_key='{KEY}', other='{SECRET}')")
    run = launch("job.snapshot=true", "--", "t.py", code=1)
    launch.cli("report", run.dir, "--html")
    assert not readable_by_others(KEY, run.dir) and not readable_by_others(SECRET, run.dir)


def test_names_that_only_start_like_a_token_are_kept():
    text = f"hf_hub_download sk-learn-baseline-2024-experiment task-{KEY} wandb login required"
    assert Redactor().text(text) == text
