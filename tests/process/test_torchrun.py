import json
import shlex
import socket
from pathlib import Path

import pytest
from harness import BIN, free_port

from launcher.cli import arguments, torchrun
from launcher.errors import LaunchError

SHOW = """#!/usr/bin/env python3
import json, os, sys
with open(os.environ["OUT"] + os.environ["RANK"], "w") as file:
    json.dump({"env": dict(os.environ), "argv": sys.argv, "unbuffered": sys.stdout.write_through}, file)
"""


@pytest.mark.parametrize(
    ("line", "env"),
    [
        (
            "--standalone --nproc_per_node=2 show.py --nnodes 9 -m -- a=b '${local_rank}' '$$x ${y}' ''",
            {},
        ),
        (
            "--nproc-per-node 2 --nnode 1 --max-restarts 3 --role trainer --master-port {port} --rdzv-id x -m show --help",
            {"OMP_NUM_THREADS": "3"},
        ),
        (
            "--rdzv-backend c10d --rdzv-endpoint localhost:0 --rdzv_id x --virtual-local-rank --no-python ./show.py",
            {"PET_NPROC_PER_NODE": "2", "PYTHONUNBUFFERED": "1"},
        ),
        ("show.py job.name=x", {"PET_NPROC_PER_NODE": "cpu", "PET_MAX_RESTARTS": "1"}),
    ],
)
def test_ranks_get_what_torchrun_gives_them(launch, line, env):
    launch.write("show.py", SHOW)
    seen = {}
    for program in ("torchrun", "launch"):
        words = shlex.split(line.replace("{port}", port := str(free_port())))
        launch.spawn([BIN / program, *words], env=env | {"OUT": f"out-{program}"}).wait(0)
        seen[program] = [
            json.loads(path.read_text()) for path in sorted(Path().glob(f"out-{program}*"))
        ]
    chosen = {
        "OUT",
        "MASTER_ADDR",
        "MASTER_PORT",
        "TORCHELASTIC_ERROR_FILE",
        "TORCHELASTIC_SIGNALS_TO_HANDLE",
    }
    chosen |= set() if "-id" in line or "_id" in line else {"TORCHELASTIC_RUN_ID"}
    assert seen["torchrun"]
    for theirs, ours in zip(seen["torchrun"], seen["launch"], strict=True):
        assert (ours["argv"], ours["unbuffered"]) == (theirs["argv"], theirs["unbuffered"])
        differing = {
            name for name, value in theirs["env"].items() if ours["env"].get(name) != value
        }
        assert differing <= chosen
        assert "--master-port" not in line or ours["env"]["MASTER_PORT"] == port


@pytest.fixture(scope="module")
def parser():
    """The installed torchrun's."""
    from torch.distributed.run import get_args_parser

    return get_args_parser()


def test_every_flag_of_the_installed_torchrun_is_taken_or_refused_by_name(parser):
    for action in parser._actions:
        for spelling in {*action.option_strings} - {"-h", "--help"}:
            for value in action.choices or ["1"]:
                words = [spelling] if action.nargs == 0 else [spelling, value]
                flags = torchrun.Flags({})
                assert flags.take(words), spelling
                name = action.dest.replace("_", "-")
                assert list(flags.given) == [name] and not words, spelling
                try:
                    flags.translate(["t.py"])
                except LaunchError as refusal:
                    assert f"--{name}" in str(refusal)


@pytest.mark.parametrize(
    "line",
    [
        "t.py -- --run x",
        "--standalone t.py -- -- x",
        "--standalone t.py x -- y",
        "--standalone t.py --",
        "--standalone -- t.py -- x",
        "--standalone -m t -- --run x -- y",
    ],
)
def test_dashes_after_the_script_are_dropped_as_torchrun_drops_them(parser, line):
    theirs = parser.parse_args(line.split())
    command = arguments.parse(line.split(), ()).command
    assert command[command.index(theirs.training_script) + 1 :] == theirs.training_script_args


@pytest.mark.parametrize("head", ["--", "job.name=x --", "job.name=x"])
def test_our_own_syntax_passes_dashes_on(head):
    assert arguments.parse([*head.split(), "t.py", "--", "x"], ()).command == ["t.py", "--", "x"]


@pytest.mark.parametrize("source", ["flag", "PET_", "TORCHELASTIC_"])
def test_the_prefix_template_has_all_of_torchruns_macros(launch, source):
    template = "${hostname} $role_name ${rank}/${local_rank} $$rank: "
    words, env = ["--role=a", "--tee=1", "--exit-barrier-timeout=2.5"], {}
    if source == "flag":
        words.append(f"--log-line-prefix-template={template}")
        env["TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"] = "the flag wins"
    else:
        env[f"{source}LOG_LINE_PREFIX_TEMPLATE"] = template
    run = launch.cli(*words, "--no-python", "echo", "hello", env=env)
    assert run.out == f"{socket.gethostname()} a 0/0 $rank: hello\n"


def test_print_completion_prints_our_own_script(launch):
    assert launch.cli("--print-completion", "zsh").out == launch.cli("completion", "zsh").out


def test_plan_shows_overrides_that_mean_the_same(launch):
    flags = "--nnodes 2 --node-rank 1 --master-addr 127.0.0.1 --nproc-per-node 4 -r 3 -t 0:1 --rdzv-conf timeout=9 --signals-to-handle SIGTERM,SIGUSR1 --duplicate-stdout-filters a,,b,c"
    first = launch.cli("plan", *flags.split(), "t.py").out.split("\n")[0]
    words = shlex.split(first)[4:-2]
    assert {
        "topology.processes_per_node=4",
        "store.endpoint=127.0.0.1:29500",
        "logs.console=0:1,*:0",
    } <= set(words)
    assert launch.plan(*words, "--", "t.py") == launch.plan(*flags.split(), "t.py")


@pytest.mark.parametrize(
    "flag",
    [
        "--rdzv-backend=etcd",
        "--logs-specs=mine",
        "--rdzv-conf=protocol=https",
        "--numa-binding=socket",
        "--print-completion=tcsh",
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(launch, flag):
    assert flag.split("=")[0] in launch.refuses(flag, "t.py")


def test_logs_and_record(launch):
    launch.write(
        "train",
        """
        import os
        from torch.distributed.elastic.multiprocessing.errors import record
        print("apple"); print("pear")
        record(lambda: 1 / (1 - int(os.environ["RANK"])))()
        """,
    )
    flags = "--nproc-per-node 2 --tee 1 --local-ranks-filter 1 --log-dir logs --duplicate-stdout-filters app"
    run = launch.cli(*flags.split(), "train", code=1)
    assert (
        run.out == "[default1]:apple\n[default1]:pear\n"
        and "rank 1 raised ZeroDivisionError" in run.err
    )
    (attempt,) = Path("logs").glob("*/attempt_0")
    assert (
        "ZeroDivisionError"
        in json.loads((attempt / "1/error.json").read_text())["message"]["message"]
    )
    assert (attempt / "filtered_stdout.log").read_text().endswith("[rank 1] apple\n")
