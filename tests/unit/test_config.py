import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.client.stored import as_yaml
from launcher.config.compose import compose
from launcher.config.overrides import expand
from launcher.errors import LaunchError
from launcher.model import values
from launcher.registry import installed

JOB = """\
topology:
  nodes: 2:4
timeouts:
  job: 1:30:00
  stall: off
job:
  warm_start: no
  env: {A: no, B: 010, C: 1.10, D: 3, E: True, F: 1e-3, G: 2024-01-02}
  args: {lr: 1e-4, fast: true, slow: false, sizes: [1, 02], shift: -x}
logs:
  console: 0:1,1:3
"""


def config(*words, text=None, command=()):
    file = None
    if text is not None:
        file = Path("job.yaml")
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return compose(installed(), expand(list(words), False)[0], file, command)


@pytest.mark.parametrize(
    "saved",
    [
        JOB.encode(),
        JOB.encode("utf-8-sig"),
        JOB.encode("utf-16"),
        JOB.replace("\n", "\r\n").encode(),
        JOB.replace("\n", "\r").encode(),
        JOB.replace("\n", "  \n").rstrip().encode(),
        f"---\n{JOB}...\n".encode(),
        f"# @package _global_\n{JOB}restart:\n  # max: 3\n".encode(),
    ],
    ids=["plain", "bom", "utf16", "crlf", "cr", "spaces", "markers", "comments"],
)
def test_yaml_means_what_was_typed(saved):
    read = config(text=saved)
    assert (read.topology.min_nodes, read.topology.max_nodes) == (2, 4)
    assert (read.timeouts.job, read.timeouts.stall, read.job.warm_start) == (5400, None, "false")
    assert list(read.job.env.values()) == ["no", "010", "1.10", "3", "True", "1e-3", "2024-01-02"]
    assert read.job.args["lr"] == "1e-4" and read.logs.console == "0:1,1:3"


def test_overrides_mean_what_was_typed():
    read = config(
        "job.env.V=1.10", "job.env.T=True", "job.env.GPUS=0,1", "+job.args.lr=1e-3", "job.env.E=",
        "logs.prefix=[${rank}]: ", "store.endpoint=[::1]:29500", "job.args.a.b=c", "job.env.Q='a b'",
    )  # fmt: skip
    assert read.job.env == {"V": "1.10", "T": "True", "GPUS": "0,1", "E": "", "Q": "a b"}
    assert read.job.args == {"lr": "1e-3", "a.b": "c"}
    assert (read.logs.prefix, read.store.endpoint) == ("[${rank}]: ", "[::1]:29500")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "job:\n  name: x\ntopology:\n  nodez: 2\n",
            "job.yaml:4: there is no key topology.nodez. Did you mean topology.nodes?",
        ),
        (
            "timeout:\n  hang: 3\n",
            "job.yaml:2: there is no key timeout.hang. Did you mean timeouts.hang?",
        ),
        (
            "\naccelerator: cudda\n",
            "job.yaml:2: there is no accelerator named cudda. Did you mean cuda?",
        ),
        (
            "defaults:\n  - override /store: flie\n",
            "job.yaml:2: there is no store named flie. Did you mean file?",
        ),
        (
            "accelerator:\n  visibility: onw\n",
            "job.yaml:2: accelerator.visibility cannot be 'onw'. Did you mean own?",
        ),
        ("timeouts:\n  job: 1:30\n", "minutes or hours"),
        (
            "backend:\n  name: slurm\n  time: 30\n",
            "job.yaml:3: backend.time cannot be 30. Give it a unit",
        ),
        ("job:\n\tname: x\n", "job.yaml:2: not valid YAML: this line has a tab"),
        ("job:\n  name: a\n  name: b\n", "job.yaml:3: name is given twice"),
        ("job:\n  name: \u201cx\u201d\n", "curly quotes"),
        ("job:\n\xa0\xa0name: x\n", "no-break space"),
        ("job:\n  name:\xa0x\n", "job.yaml:2: this has a no-break space"),
        ("```yaml\njob:\n  name: x\n```\n", "Markdown fence"),
        ("job: {}\n---\njob: {}\n", "second document"),
        (b"job:\n  name: caf\xe9\n", "job.yaml:2: this is not UTF-8"),
        ("- a\n", "a config is a mapping"),
        (
            "job:\n  env:\n    A: ${job.nmae}\n",
            "job.yaml:3: cannot resolve job.env.A: nothing is called job.nmae. Did you mean job.name?",
        ),
        ("job:\n  name: ${job.name}\n", "refers to itself"),
        ("run:\n  dir: out${rank}\n", "run.dir cannot use the rank"),
        ("topology: {nodes: 100000, processes_per_node: 8}", "past the limit of 262,144"),
        ("#" * 2_000_000, "limit of 1 MiB"),
        ("a: " + "[" * 100 + "]" * 100, "levels deep"),
        ("a: " + "[" * 100_000, "nest"),
        ("a: &a [*a]", "past the limit"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30)),
            "aliases",
        ),
        (
            "job:\n env:\n  A0: x\n"
            + "".join(f"  A{n + 1}: ${{.A{n}}}${{job.env.A{n}}}\n" for n in range(30)),
            "expands past",
        ),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_file_gets_its_line_and_the_fix(text, message):
    with pytest.raises(LaunchError) as caught:
        config(text=text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("+recipe=cpu_dpp", "Did you mean cpu_ddp?"),
        ("topology.proceses_per_node=2 -- true", "Did you mean topology.processes_per_node?"),
        ("topology.proceses=2 -- true", "Did you mean topology.processes_per_node?"),
        ("nodes=2 -- true", "Did you mean topology.nodes?"),
        ("backend=slrum -- true", "Did you mean slurm?"),
        ("backend.partition=a -- true", "Add backend=slurm"),
        ("job.args.lr=1,2 -- true", "--multirun"),
        ("stauts", "Did you mean status?"),
        ("--multrun", "Did you mean --multirun?"),
        ("topology.nodes=2 -- true", "store.endpoint=HOST:PORT"),
        ("job.name=x", "nothing to run"),
        ("missing.yaml", "cannot read missing.yaml"),
        ("-- trian.py", "Did you mean train.py?"),
        ("-- no-such-program", "no program no-such-program"),
        ("job.python=/no/python -- train.py", "job.python is /no/python"),
        ("job.warm_start=true -- true", "cannot be met"),
        ("run.root=train.py/x -- true", "cannot write the run directory"),
    ],
)
def test_bad_input_starts_nothing(launch, words, message):
    launch.write("train.py", "open('ran', 'w')")
    assert message in launch.refuses(*words.split())
    assert not Path("ran").exists()


def test_layers_apply_in_order(launch):
    launch.write(
        "config/launch/defaults.yaml",
        "backend: {account: lab}\nrestart: {max: 1, repeats: 9}\nstore: file",
    )
    launch.write(
        "recipes/mine.yml", "# Mine.\ndefaults:\n  - cpu_ddp\n  - store: native\nrestart: {max: 2}"
    )
    launch.write("base.yaml", "timeouts: {hang: 5m}")
    read = config(
        "+recipe=mine",
        "backend=slurm",
        "job.name=n${restart.max}",
        text="defaults: [base]\nrestart: {max: 3}",
    )
    assert (read.restart.max, read.restart.repeats, read.job.name) == (3, 9, "n3")
    assert (read.topology.processes_per_node, read.accelerator.name, read.store.name) == (
        4,
        "cpu",
        "native",
    )
    assert (read.timeouts.hang, read.backend.extra) == (300, {"account": "lab"})
    assert config().backend.extra == {} and config().store.name == "file"
    assert (
        config("+recipe=cpu_ddp", "~topology.processes_per_node").topology.processes_per_node == 1
    )
    listing = launch.cli("list").out
    assert "+recipe=mine" in listing and "Mine." in listing and "accelerator=tpu" in listing


def test_the_command_arrives_byte_for_byte(launch):
    launch.write("show.py", "import os, sys; print([os.fsencode(a).hex() for a in sys.argv[1:]])")
    words = [
        "${x}",
        "${rank}",
        "a=b",
        "+c",
        "'q' \"r\"",
        "",
        "--",
        "--help",
        "\\${y}",
        "\udcff",
        "$$",
    ]
    expected = str([word.encode(errors="surrogateescape").hex() for word in words]) + "\n"
    for warm in ("true", "false"):
        assert launch(f"job.warm_start={warm}", "--", "show.py", *words).log() == expected


def test_args_env_and_wrapper_know_the_rank(launch):
    launch.write("job.yaml", JOB)
    words = ["job.yaml", "job.env.OUT=r${rank}.a${attempt}", "job.args.seed=${local_rank}"]
    plan = launch.plan(
        *words, "job.wrapper=nsys -o p${rank}", "topology.processes_per_node=2", "--", "t.py"
    )
    last = plan["ranks"][-1]
    assert last["command"][:3] == ["nsys", "-o", "p7"] and last["env"]["OUT"] == "r7.a0"
    assert " ".join(last["command"][5:]) == "t.py --lr 1e-4 --fast --sizes 1 02 --shift=-x --seed 1"
    assert not Path("runs").exists()


def test_multirun_sweeps_a_flag(launch):
    launch.write("t.py", "import sys; print(*sys.argv[1:]); sys.exit(sys.argv[2] == '0.10')")
    run = launch.cli(
        "--multirun", "job.args.lr=0.10,0.01", "job.args.n=range(1,3)", "--", "t.py", code=1
    )
    assert [line for line in run.out.split("\n") if "--lr" in line] == [
        f"[rank 0] --lr {lr} --n {n}" for lr in ("0.10", "0.01") for n in (1, 2)
    ]
    assert run.out.count("succeeded") == run.out.count("failed") == 2


def test_a_used_run_directory_is_not_overwritten(launch):
    launch("--", "true", run_dir="out")
    assert "holds another run" in launch.refuses("run.dir=out", "--", "true")


def test_secrets_stay_out_of_stored_files(launch):
    launch.write(
        "t.py",
        "import os, sys; raise OSError(os.environ['HF_TOKEN'] + os.environ['MY_KEY'] + sys.argv[2])",
    )
    words = [
        "job.env.MY_KEY=typed-secret-2",
        "job.args.auth=${oc.env:HF_TOKEN}",
        "job.env.DB=pg://me:pw3@db/x",
        "job.env.DB_PASS=pw4",
    ]
    env = {"HF_TOKEN": "inherited-secret-1"}
    run = launch(*words, "--", "t.py", env=env, code=1)
    assert "inherited-secret-1typed-secret-2inherited-secret-1" in run.log(name="stderr.log")
    stored = [
        path
        for path in run.dir.rglob("*")
        if path.is_file() and path.suffix in (".json", ".jsonl", ".yaml")
    ]
    text = "".join(p.read_text() for p in stored if p.name != "error.json")
    text += launch.cli("plan", *words, "--", "t.py", env=env).out + json.dumps(
        launch.plan(*words, "--", "t.py", env=env)
    )
    assert not [secret for secret in ("secret-1", "secret-2", "pw3", "pw4") if secret in text]


@settings(max_examples=30)
@given(st.lists(st.text("a${}\\ '\"\n:=,-0", max_size=8), min_size=1, max_size=4))
def test_a_stored_config_reads_back_the_same(command):
    first = config("job.env.R=\\\\${rank}", "backend=slurm", "backend.time=90s", command=command)
    assert config(text=as_yaml(first)) == first


FRAGMENTS = [
    "job", "env", "args", "topology", "nodes", "defaults", "backend", "name", "recipe", "logs", ":", ": ", "\n",
    "  ", "- ", "[", "]", "{", "}", ",", "&a ", "*a", "<<", "${", "1", "x", "'", '"', "!!", "null", ".", "=", "?",
]  # fmt: skip


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    st.sampled_from(sorted(installed().config_keys())),
)
def test_any_input_gives_a_config_or_a_message(text, key):
    section, name = key.split(".")
    for words, file in (
        ([], text),
        ([f"{key}={text}"], None),
        ([], f"{section}:\n  {name}: {text}"),
        ([], f"defaults: [{text}]"),
        ([f"+recipe={text}"], None),
    ):
        try:
            assert config(*words, text=file).topology.max_nodes >= 1
        except LaunchError as error:
            assert str(error)


@given(st.text("0123456789:-.,*smhd []/e", max_size=12))
def test_value_parsers_raise_only_value_errors(text):
    for parse in (
        values.duration,
        values.node_range,
        values.routes,
        values.meeting_point,
        values.words,
    ):
        try:
            assert parse(text) == parse(text)
        except ValueError as error:
            assert "invalid literal" not in str(error)
