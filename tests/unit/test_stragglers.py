"""Stragglers: the pure function on modelled jobs, then real jobs. benchmarks/ has the rates."""

import random

import pytest
from harness import ROOT, line_of

from launcher.diagnosis import stragglers
from launcher.model.evidence import Location
from launcher.model.live import Gap, Pace, Queued, Spot, Step
from launcher.plugins.torch import devices, pace

USUAL, EXTRA = Location("train.py", 1), Location("train.py", 2)
WORLD = ("0-7",)


def paces(extra, steps=24, ranks=8, seed=0, groups=lambda rank: WORLD, delay=lambda rank: 0):
    """Ranks work for a second and `extra(rank, step)`, and then wait for the slowest."""
    dice, now, made = random.Random(seed), 0, {rank: [] for rank in range(ranks)}
    spent = dict.fromkeys(made, 0)
    for step in range(steps):
        more = {rank: extra(rank, step) for rank in made}
        took = 1.1 + max(more.values())
        for rank in made:
            busy = min(1, (1 + more[rank]) / took + dice.gauss(0, 0.04))  # the sampler's error
            made[rank].append(Step(now, now + took, busy, 1, delay(rank)))
            spent[rank] += more[rank]
        now += took
    return [
        Pace(
            rank,
            tuple(own),
            (Spot(USUAL, steps / now), Spot(EXTRA, spent[rank] / now)),
            groups(rank),
        )
        for rank, own in made.items()
    ]


def find(found, known=(), hosts=lambda rank: "h"):
    return stragglers.find(found, {pace.rank: hosts(pace.rank) for pace in found}, known)


@pytest.mark.parametrize(
    ("ranks", "slow"), [(2, {1}), (8, {5}), (8, {0, 6}), (8, {4, 5, 6, 7}), (512, {77})]
)
def test_ranks_that_are_a_fifth_slower_are_named_with_their_line(ranks, slow):
    for seed in range(10):
        found = find(paces(lambda rank, step: 0.2 * (rank in slow), 20, ranks, seed))
        assert found.keys() == slow
        for lag in found.values():
            assert lag.location == EXTRA and 1.1 < stragglers.slowdown(lag.excess) < 1.3


INNOCENT = {
    "balanced": lambda dice: lambda rank, step: 0,
    "a slow start": lambda dice: lambda rank, step: 30 * (rank == 1 and step < 3),
    "checkpoints": lambda dice: lambda rank, step: 20 * (rank == 0 and step % 5 == 4),
    "an evaluation of ten steps": lambda dice: lambda rank, step: rank == 0 and 30 <= step < 40,
    "noise": lambda dice: lambda rank, step: dice.expovariate(5),
    "hiccups": lambda dice: lambda rank, step: dice.random() < 0.25,
    "slowness that moves": lambda dice: lambda rank, step: 0.5 * (step // 8 % 4 == rank),
}


@pytest.mark.parametrize("name", INNOCENT)
def test_what_is_no_straggler(name):
    for seed in range(8):
        whole = paces(INNOCENT[name](random.Random(seed)), 100, 4 + seed % 5, seed)
        for end in range(20, 100, 4):
            so_far = [Pace(p.rank, p.steps[:end], p.spots, p.groups) for p in whole]
            assert not find(so_far), (seed, end)


def test_ranks_are_compared_only_with_those_that_they_can_hold_up():
    def heavier(rank, step):
        return 0.5 * (rank >= 6)

    assert not find(paces(heavier, groups=lambda rank: ("0-5",) if rank < 6 else ("6-7",)))
    chained = paces(heavier, groups=lambda rank: (f"pair {rank // 2}", f"stage {rank % 2}"))
    assert find(chained).keys() == {6, 7}


def test_bad_luck_with_a_crowded_hosts_cpus_is_no_fault_but_a_crowded_host_is():
    crowded = paces(lambda rank, step: 0.3 * (rank == 2), delay=lambda rank: 0.22 * (rank == 2))
    assert not find(crowded)
    assert find(crowded, hosts=lambda rank: f"h{rank}").keys() == {2}


def test_a_known_straggler_stays_one_until_it_has_caught_up():
    def until(last):
        return paces(lambda rank, step: 0.3 * (rank == 3 and step < last), steps=100)

    assert find(until(84), known={3}).keys() == {3} and not find(until(84))
    assert not find(until(70), known={3})


def on_devices(host_late, device_slow, timing, syncs=True):
    """As NCCL records it: hosts queue a step in 20 ms, devices take 300, and a watchdog notices
    what has completed ten times a second. Rank 2's host or device takes that much longer."""
    host, device, dice = [0.0] * 4, [0.0] * 4, random.Random(0)
    entries, steps = [[] for _ in host], [[] for _ in host]
    for _ in range(45):
        began = list(host)
        host = [now + 0.02 + host_late * (rank == 2) for rank, now in enumerate(host)]
        ready = [max(device[r], host[r]) + 0.3 + device_slow * (r == 2) for r in range(4)]
        done = max(ready) + 0.01
        for rank in range(4):
            entry = {
                "time_created_ns": host[rank] * 1e9,
                "time_discovered_completed_ns": (done + dice.uniform(0, 0.1)) * 1e9,
            }
            entries[rank].append(
                entry | ({"duration_ms": (done - ready[rank]) * 1e3} if timing else {})
            )
            device[rank], host[rank] = done, max(host[rank], done if syncs else done - 2)
            steps[rank].append({"start": began[rank], "end": host[rank], "busy": 1})
    found = []
    for rank in range(4):
        settled, _ = devices.settle(steps[rank], entries[rank], 0)
        late = host_late * (rank == 2) * len(steps[rank]) / host[rank]
        spots = Spot(USUAL, 1 - late), Spot(EXTRA, late)
        found.append(Pace(rank, tuple(Step(**each) for each in settled), spots, WORLD, not timing))
    return find(found)


@pytest.mark.parametrize("timing", [False, True])
def test_hosts_that_run_ahead_of_their_devices(timing):
    assert not on_devices(0, 0, timing) and not on_devices(0, 0, timing, syncs=False)
    late = on_devices(0.15, 0, timing)
    assert late.keys() == {2} and late[2].location == EXTRA
    assert 1.25 < stragglers.slowdown(late[2].excess) < 1.6
    assert not on_devices(0.15, 0, timing, syncs=False), "the queue hides it, so it costs nothing"
    slow = on_devices(0, 0.1, timing)
    assert {rank: lag.location for rank, lag in slow.items()} == ({2: None} if timing else {})


def queueing(late, was_idle=True):
    """Each step, four ranks queue one collective in each of their groups. `late` has how much later
    than at the step's start, by rank and group."""
    found = []
    for rank, groups in late.items():
        steps, before = [], Queued(next(iter(groups)), 0, 0)
        for step in range(1, 46):
            gaps = []
            for group, delay in groups.items():
                gaps.append(Gap(before, before := Queued(group, step, step + delay), was_idle))
            steps.append(Step(step, step + 1, 1, gaps=tuple(gaps)))
        found.append(Pace(rank, tuple(steps), (), tuple(groups)))
    return find(found)


def test_the_rank_that_queues_a_collective_last_is_named():
    late = {rank: {"0-3": 0.4 if rank == 2 else 0.1} for rank in range(4)}
    assert queueing(late).keys() == {2} and queueing(late)[2].excess == pytest.approx(0.3)
    assert not queueing(late, was_idle=False), "its device had work to do meanwhile"
    assert not queueing({rank: {"0-3": 0.4} for rank in range(4)})


def test_a_rank_that_queues_late_because_it_waited_in_another_group_is_not_named():
    late = {
        0: {"0-1": 0.1, "0-3": 0.11},
        1: {"0-1": 0.1, "0-3": 0.11},
        2: {"2-3": 0.5, "0-3": 0.51},
        3: {"2-3": 0.1, "0-3": 0.51},
    }
    assert queueing(late).keys() == {2}


@pytest.mark.parametrize(("cost", "pause"), [(0, 2.5), (0.007, 2.5), (0.01, 5), (0.05, 20)])
def test_a_recorder_that_is_slow_to_read_is_read_less_often(cost, pause):
    assert pace.pause_after(cost) == pause


SLOW = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
def augment():
    time.sleep(0.1)  # here
go_on = torch.ones(1)
while go_on:
    time.sleep(0.05)
    if dist.get_rank() == 1 and not os.path.exists("better"): augment()
    go_on.fill_(not os.path.exists("go"))
    dist.all_reduce(go_on, dist.ReduceOp.MIN)
"""


def test_a_straggler_is_told_once_and_so_is_its_end(launch):
    run = launch.start("--", launch.write("t.py", SLOW), ranks=3).until("straggler: rank 1 on")
    assert "t.py:4, in augment" in launch.cli("status", run.dir).out
    launch.write("better", "")
    run.until("no longer waits for rank 1")
    launch.write("go", "")
    (slow,) = run.wait(0).report["stragglers"]
    assert slow["ranks"] == [1] and slow["hosts"] == [run.report["ranks"][1]["host"]]
    assert slow["location"]["line"] == line_of("t.py", "# here") and slow["slowdown"] > 1.2
    assert run.err.count("straggler:") == len(run.events("straggler")) == 1
    assert run.report["time"]["stragglers"] > 0


@pytest.mark.parametrize(
    "kind", ["jax", *(pytest.param(k, marks=pytest.mark.slow) for k in ("ddp", "fsdp", "pipeline"))]
)
def test_in_real_training(launch, kind):
    pace = ROOT / "benchmarks/programs/paced.py"
    program = pace.with_stem("paced_jax" if kind == "jax" else "paced_torch")
    words = ["accelerator=cpu", "--", program, kind]
    run = launch.start(*words, 1, 2, 1.0, ranks=3, env={"STEPS": "10000"}).until("straggler:")
    run.send(15)
    (slow,) = run.wait(143).report["stragglers"]
    assert slow["ranks"] == [2] and slow["location"]["line"] == line_of(pace, "# the slow line")
