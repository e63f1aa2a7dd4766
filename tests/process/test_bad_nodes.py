"""Checks before an attempt, and which nodes are left out. The clusters' own files have more."""

import random
import sys

import pytest
from harness import ROOT, wait_until
from simulation import World

from launcher.control.effects import JobEnded
from launcher.model.schema import Config, Restart, Timeouts, Topology

ECC = "CUDA error: uncorrectable ECC error encountered"


def with_a_spare(node, *words, script, sick=1, nodes=2):
    """Node `sick` has SICK=1."""

    def start(n):
        return node(
            nodes,
            *("topology.spares=1", f"topology.node_rank={n}", *words),
            script=f"until [ -e all ]; do sleep .05; done; {script}",
            env={"SICK": "1" if n == sick else "", "NODE": str(n)},
            run_dir="run",
        )

    runs = [start(n) for n in range(nodes)]
    if nodes == 1:  # a spare that came first would be enough by itself, and would start at once
        wait_until(lambda: runs[0].events("node_joined"))
    return [*runs, start(nodes)]


def once_all_have_come(launch, runs, but=None):
    """The exit codes. A node that is left out ends at once with 1, unless it coordinates."""
    wait_until(lambda: len(runs[0].events("node_joined")) == len(runs))
    launch.write("all", "")
    return [run.code for n, run in enumerate(runs) if run.wait() and n != but]


@pytest.mark.parametrize(("nodes", "sick"), [(2, 0), (2, 1), (1, 0)])
def test_a_node_that_fails_the_users_check_is_replaced_by_a_spare(launch, node, nodes, sick):
    check = "restart.check='test -z \"$SICK\" || { echo no IB link >&2; exit 3; }'"
    runs = with_a_spare(node, check, script='test -z "$SICK"', sick=sick, nodes=nodes)
    assert once_all_have_come(launch, runs, but=sick) == [0] * nodes
    (excluded,) = runs[0].report["excluded"]
    assert excluded["reason"] == "restart.check exited with code 3: no IB link"
    assert (
        runs[0].report["attempts"] == 1 and "left out " in runs[-1].err.rpartition("succeeded")[2]
    )


def test_a_hardware_error_needs_no_restarts_and_no_second_time(launch, node):
    launch.write("t.py", f"import os\nif os.environ['SICK']: raise RuntimeError('{ECC}')")
    runs = with_a_spare(node, script=f"exec {sys.executable} t.py")
    assert once_all_have_come(launch, runs, but=1) == [0, 0] and runs[0].report["attempts"] == 2
    assert "hardware error: rank 1 raised" in runs[0].report["excluded"][0]["reason"]


@pytest.mark.slow
def test_a_node_that_keeps_crashing_is_left_out_and_the_weights_are_the_same(launch, node):
    program = ROOT / "examples/resumable.py"
    calm = launch("--", program).log().splitlines()[-1]
    runs = with_a_spare(
        node,
        "restart.max=5",
        script=f'k=0; test -z "$SICK" || k=0.3; exec {sys.executable} {program} --kill $k',
    )
    assert once_all_have_come(launch, runs, but=1) == [0, 0] and calm in runs[0].out
    assert (
        runs[0].report["attempts"] == 3 and "two crashes" in runs[0].report["excluded"][0]["reason"]
    )


def test_an_error_that_follows_its_rank_excludes_no_node(launch, node):
    runs = with_a_spare(node, "restart.max=5", script='echo on $NODE; test "$RANK" != 1')
    assert once_all_have_come(launch, runs) == [1, 1, 1]
    assert [runs[0].log(1, attempt=n) for n in range(6)] == [f"on {n}\n" for n in "112111"]
    assert not runs[0].report["excluded"] and "is not at fault" in runs[0].err


def test_checks_run_before_each_attempt(launch):
    words = ["restart.max=3", "restart.check='test $LAUNCH_ATTEMPT -lt 2'", "--", "false"]
    run = launch(*words, code=1)
    assert run.report["attempts"] == 2 and "because restart.check exited with code 1" in run.err


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (
            ["restart.check=false"],
            1,
            "cannot run the job, because restart.check exited with code 1",
        ),
        (
            ["restart.check=sleep 600", "restart.check_timeout=0.2"],
            1,
            "took more than restart.check_timeout",
        ),
        (["restart.check=nonesuch"], 2, "restart.check cannot be run"),
        (["restart.check=[nonesuch]"], 2, "restart.check cannot be run"),
    ],
)
def test_a_check_that_fails_on_the_only_node(launch, words, code, said):
    run = launch(*words, "--", "touch", "ran", code=code)
    assert said in run.cause["summary"] and not (launch.folder / "ran").exists()


def test_gpus_are_checked(launch):
    words = ["accelerator=cuda", "--", "true"]
    assert (
        "GPU 1 has had 2 uncorrected"
        in launch(*words, ranks=2, env=launch.fake_gpus(ecc={"1": 2}), code=1).cause["summary"]
    )
    launch("accelerator.check_health=false", *words, ranks=2, env=launch.fake_gpus(ecc={"1": 2}))
    held = launch(*words, env=launch.fake_gpus(ecc={"0": 0, "3": 9}, used={"0": 40 << 30}))
    assert "hold 40.0 of 80 GiB on GPU 0; going on" in held.err
    lose = [
        "restart.max=1",
        *words[:2],
        "sh",
        "-c",
        """echo '{"lost": {"1": true}}' >new$RANK; mv new$RANK nvml.json; false""",
    ]
    assert (
        "1 of its 4 GPUs can no longer be found"
        in launch(*lose, ranks=4, env=launch.fake_gpus(), code=1).report["excluded"][0]["reason"]
    )


@pytest.mark.parametrize("trouble", ["check", "crash"])
def test_any_node_can_be_the_bad_one_and_any_other_be_lost_afterwards(trouble):
    for seed in range(60):
        dice = random.Random(seed)
        count, timeouts = dice.randint(2, 4), Timeouts(init=60, settle=1, heartbeat=4, shutdown=6)
        config = Config(Topology(str(count), spares=2), timeouts=timeouts, restart=Restart(9))
        world = World(config, dice, work=100)
        nodes = [
            world.start(host, has_checks=True, node_rank=host if host < count else None)
            for host in range(count + 2)
        ]
        bad = dice.choice(nodes[:count])
        bad.is_sick = trouble == "check"
        for _ in range(2):
            world.run(until=world.now + 5)
            bad.fail()
            world.run(until=world.now + 10)
        dice.choice([each for each in world.alive if each.ranks or each.coordinates]).kill()
        world.run(until=2000)
        (report,) = {each.ending.report for each in nodes if isinstance(each.ending, JobEnded)}
        excluded = [event["host"] for event in world.events if event["event"] == "node_excluded"]
        assert not world.alive and report.state == "succeeded", (seed, world.trace)
        assert excluded == [f"h{bad.host}"], (seed, world.trace)
