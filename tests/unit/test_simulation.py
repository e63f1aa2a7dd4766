"""Seeded schedules of joins, losses, partitions, late messages and signals. See simulation.py.

`SIMULATION_ROUNDS=5000` is the long form. Each start of ranks checks that no other attempt is live.
"""

import contextlib
import dataclasses
import os
import random

import pytest
from simulation import World

from launcher.config.placement import placed
from launcher.control.effects import JobEnded
from launcher.model.messages import Rerun
from launcher.model.schema import Config, Ready, Restart, Role, Timeouts, Topology

ROUNDS = int(os.environ.get("SIMULATION_ROUNDS", 200))
BATCHES = [range(start, min(start + 50, ROUNDS)) for start in range(0, ROUNDS, 50)]
HEARTBEAT = 4
LONG_ENOUGH_TO_RECOVER = 5 * HEARTBEAT

each_batch = pytest.mark.parametrize("seeds", BATCHES, ids=lambda seeds: f"from {seeds[0]}")


@contextlib.contextmanager
def job(seed, nodes, count, restarts, work=20, scope=None, watch=False, spares=0, **hello):
    """The job is running on `count` nodes at first, and has ended afterwards."""
    dice = random.Random(seed)
    timeouts = Timeouts(init=60, settle=1, heartbeat=HEARTBEAT, shutdown=6)
    config = Config(Topology(nodes, spares=spares), timeouts=timeouts, restart=Restart(restarts))
    config = dataclasses.replace(config, job=dataclasses.replace(config.job, watch=watch))
    world = World(with_roles(config, scope) if scope else config, dice, work)
    try:
        with_ranks = nodes == str(count) and dice.random() < 0.5
        for host in dice.sample(range(count), count):
            own = hello | ({"node_rank": host} if with_ranks else {})
            world.at(dice.uniform(0, 0.5), lambda host=host, own=own: world.start(host, **own))
        world.run(until=4)
        yield world
    except BaseException as error:
        raise AssertionError(
            f"seed {seed}, {nodes} nodes:\n" + "\n".join(world.trace[-200:])
        ) from error


def with_roles(config, scope):
    """A server, a trainer on every node, and three replicas that restart by `scope`."""
    usual = {"timeouts": config.timeouts, "restart": config.restart}
    roles = {
        "server": Role(service=True, ready=Ready(log="up"), **usual),
        "trainer": Role(after=["server"], topology=config.topology, **usual),
        "actor": Role(replicas=3, timeouts=config.timeouts, restart=Restart(9, scope)),
    }
    return placed(dataclasses.replace(config, roles=roles), has_its_nodes=True)


def final_reports(world):
    world.run(until=world.now + 2000)
    assert not world.alive, f"{[node.id for node in world.alive]} never ended"
    endings = [node.ending for node in world.nodes if isinstance(node.ending, JobEnded)]
    return {ending.report for ending in endings}


@each_batch
def test_no_healthy_job_is_ended_or_restarted(seeds):
    for seed in seeds:
        dice = random.Random(seed)
        count = dice.randint(2, 5)
        nodes, restarts = dice.choice([(f"{count}", 0), (f"{count}", 2), (f"1:{count}", 0)])
        with job(seed, nodes, count, restarts) as world:
            active = list(world.alive)
            for _ in range(dice.randint(1, 6)):
                harmless_trouble(world, active)
                world.run(until=world.now + dice.uniform(1.5, 3))
            (report,) = final_reports(world)
            assert (report.state, report.attempts) == ("succeeded", 1)
            assert all(isinstance(node.ending, JobEnded) for node in active)
            assert [event["event"] for event in world.events].count("finished") == 1


def harmless_trouble(world, active):
    dice = world.dice
    spares = [node for node in world.alive if node not in active]
    world.most_delay = dice.choice([0.005, HEARTBEAT / 20])
    match dice.choice(["spare", "unfit", "spare goes", "glitch", "pause"]):
        case "spare":
            world.start(dice.randint(8, 12))
        case "unfit":
            world.start(dice.randint(8, 12), problem="no room")
        case "spare goes" if spares:
            spare = dice.choice(spares)
            dice.choice(
                [spare.kill, spare.power_off, lambda: spare.signal(dice.choice(["HUP", "INT"]))]
            )()
        case "glitch":
            world.split([dice.choice(active).host])
            world.after(HEARTBEAT / 4, world.heal)
        case "pause":  # of the whole job, for much longer than the heartbeat
            for node in world.alive:
                node.freeze(3 * HEARTBEAT)
            world.run(until=world.now + 3 * HEARTBEAT)


@each_batch
def test_a_job_survives_the_loss_of_any_one_node_at_a_time(seeds):
    for seed in seeds:
        dice = random.Random(seed)
        count = dice.randint(2, 5)
        nodes, restarts = dice.choice([(f"{count}", 9), (f"1:{count}", 0)])
        with job(seed, nodes, count, restarts, work=1e6) as world:
            for _ in range(dice.randint(1, 4)):
                coordinator = next(node for node in world.alive if node.coordinates)
                victim, told = (
                    dice.choice([coordinator, dice.choice(world.alive)]),
                    len(world.events),
                )
                how = lose_and_replace(world, victim)
                causes = [event["cause"] for event in world.events[told:] if event.get("cause")]
                if how in ("kill", "power", "TERM"):
                    assert [cause["hosts"] for cause in causes] == [[f"h{victim.host}"]]
                assert len({node.ranks for node in world.alive}) == 1
                assert len(world.alive) == count and world.alive[0].ranks
            for node in world.alive:
                node.finish(node.ranks)
            (report,) = final_reports(world)
            assert report.state == "succeeded"


@each_batch
def test_with_a_spare_two_nodes_outlive_the_silence_of_either(seeds):
    for seed in seeds[:10]:
        with job(seed, "2", 2, 1) as world:
            victim, spare = world.dice.choice(world.alive), world.start(8)
            world.run(until=world.now + HEARTBEAT)
            victim.power_off()
            (report,) = final_reports(world)
            assert (report.state, report.attempts) == ("succeeded", 2)
            assert isinstance(spare.ending, JobEnded)


def lose_and_replace(world, node):
    dice = world.dice
    how = dice.choice(["kill", "power", "TERM", "cut", "suspend"])
    pause = dice.uniform(3, 3 * HEARTBEAT)
    if how == "cut":
        world.split([node.host], both_ways=dice.random() < 0.7)
        world.after(pause, world.heal)
    elif how == "suspend":
        node.freeze(pause)
    else:
        {"kill": node.kill, "power": node.power_off, "TERM": lambda: node.signal("TERM")}[how]()
        world.after(
            pause + 6 * (how == "TERM"),
            lambda: world.start(node.host, node_rank=node.hello.node_rank),
        )
    world.run(until=world.now + pause + LONG_ENOUGH_TO_RECOVER + 6)
    return how


@each_batch
def test_whatever_happens_there_is_one_attempt_and_one_report_and_an_end(seeds):
    for seed in seeds:
        dice = random.Random(seed)
        count = dice.randint(2, 6)
        nodes = dice.choice([f"{count}", f"1:{count}", f"2:{count + 1}"])
        with job(seed, nodes, count, dice.choice([0, 2, 9]), work=dice.uniform(5, 40)) as world:
            for _ in range(dice.randint(1, 12)):
                if world.alive:
                    any_trouble(world, dice.choice(world.alive))
                world.run(
                    until=world.now
                    + dice.choice([0.002, 0.02, 1, HEARTBEAT, 10]) * dice.uniform(0, 2)
                )
            world.most_delay = 0.005
            if dice.random() < 0.5:
                world.heal()
            assert len(final_reports(world)) <= 1


def any_trouble(world, node):
    dice = world.dice
    hosts = sorted({each.host for each in world.alive})
    match dice.choice(
        [
            "kill",
            "power",
            "signal",
            "fail",
            "reset",
            "suspend",
            "split",
            "split",
            "heal",
            "slow",
            "join",
        ]
    ):
        case "kill":
            node.kill()
        case "power":
            node.power_off()
        case "signal":
            node.signal(dice.choice(["TERM", "TERM", "HUP", "INT"]))
        case "fail":
            node.fail()
        case "reset":
            node.reset_connection()
        case "suspend":
            node.freeze(dice.uniform(0, 10 * HEARTBEAT))
        case "split":
            world.split(dice.sample(hosts, dice.randint(1, len(hosts))), dice.random() < 0.7)
        case "heal":
            world.heal()
        case "slow":
            world.most_delay = dice.choice([0.005, 0.2, HEARTBEAT / 2])
        case "join":
            world.start(8 + len(world.nodes) % 8)


# Several gangs.

SCOPES = ["job", "role", "replica"]


def attempts_of_gangs(world):
    return {name: gang.attempt for node in world.alive for name, gang in node.gangs.items()}


@each_batch
def test_a_restart_of_some_gangs_leaves_the_others_running(seeds):
    for seed in seeds[:20]:
        count, scope = 1 + seed % 4, SCOPES[1 + seed % 2]
        with job(seed, str(count), count, seed % 3, work=60, scope=scope) as world:
            for _ in range(world.dice.randint(1, 3)):
                before, victim = attempts_of_gangs(world), f"actor.{world.dice.randrange(3)}"
                for node in world.alive:
                    node.fail(victim)
                world.run(until=world.now + 10)
                after = attempts_of_gangs(world)
                changed = {name for name in before if after[name] != before[name]}
                assert changed == (
                    {victim} if scope == "replica" else {f"actor.{n}" for n in range(3)}
                )
            (report,) = final_reports(world)
            assert report.state == "succeeded"


@each_batch
def test_the_gang_that_failed_first_is_blamed_whichever_is_heard_of_first(seeds):
    for seed in seeds[:20]:
        count = 1 + seed % 4
        with job(seed, str(count), count, 0, scope="job") as world:
            world.run(until=8)
            world.most_delay = world.dice.choice([0.005, 0.1])
            for node in world.alive:
                world.after(world.dice.uniform(0, 0.5), node.fail, "server")
                world.after(
                    world.dice.uniform(0, 0.5), node.fail, "trainer", "ConnectionResetError"
                )
            (report,) = final_reports(world)
            assert (report.cause.role, report.cause.kind) == ("server", "exception")


@each_batch
def test_whatever_happens_to_gangs_each_has_one_attempt_and_the_job_one_report_and_an_end(seeds):
    for seed in seeds:
        dice = random.Random(seed)
        count, restarts, work = dice.randint(1, 4), dice.choice([0, 2, 9]), dice.uniform(5, 40)
        with job(seed, str(count), count, restarts, work, dice.choice(SCOPES)) as world:
            for _ in range(dice.randint(1, 12)):
                if world.alive:
                    node = dice.choice(world.alive)
                    node.fail() if dice.random() < 0.4 else any_trouble(world, node)
                pause = dice.choice([0.002, 0.02, 1, HEARTBEAT, 10]) * dice.uniform(0, 2)
                world.run(until=world.now + pause)
            world.most_delay = 0.005
            if dice.random() < 0.5:
                world.heal()
            assert len(final_reports(world)) <= 1


@each_batch
def test_one_of_two_nodes_takes_over_however_slowly_the_other_dies(seeds):
    for seed in seeds[:10]:
        with job(seed, "2", 2, 1) as world:
            next(node for node in world.alive if node.coordinates).kill()
            world.run(until=world.now + 2 * HEARTBEAT)
            assert world.alive[0].coordinates


def events_of(world, kind):
    return [event for event in world.events if event["event"] == kind]


def test_a_watched_job_that_loses_a_node_at_rest_ends_as_its_last_attempt_did():
    for seed in range(20):
        with job(seed, "2:3", 3, 0, work=5, watch=True) as world:
            world.run(until=20)
            assert events_of(world, "resting")
            world.dice.choice(world.alive).kill()
            assert {report.state for report in final_reports(world)} == {"succeeded"}


def test_a_bug_that_is_fixed_under_watch_leaves_no_node_excluded():
    for seed in range(10):
        with job(seed, "1", 3, 2, watch=True, spares=2) as world:
            while not events_of(world, "resting"):
                for node in world.alive:
                    if node.ranks and not node.error:
                        node.fail()
                        if events_of(world, "node_benched"):  # it now fails in another way
                            node.error = dataclasses.replace(node.error, type="KeyError")
                world.run(until=world.now + 3)
            assert events_of(world, "node_benched") and not events_of(world, "node_cleared")
            world.alive[0].step(Rerun(events_of(world, "resting")[0]["attempts"]))
            (report,) = final_reports(world)
            assert (report.state, report.excluded) == ("succeeded", ())


def test_a_rerun_that_finds_a_node_gone_ends_the_job_as_its_last_attempt_did():
    for seed in range(10):
        with job(seed, "2", 2, 0, work=5, watch=True, has_checks=True) as world:
            world.run(until=20)
            (other,) = [node for node in world.alive if not node.coordinates]
            other.power_off()
            world.alive[0].step(Rerun(1))
            world.run(until=world.now + 5 * HEARTBEAT)
            assert not world.alive
            assert {(each.state, each.attempts) for each in final_reports(world)} == {
                ("succeeded", 1)
            }


@pytest.mark.parametrize("second_node_at", [0.2, 0.8, 1.5])
def test_a_role_that_is_ready_just_in_time_is_not_late(second_node_at):
    config = with_roles(Config(Topology("2")), "job")
    server = dataclasses.replace(config.roles["server"], ready=Ready(log="up", timeout=1.5))
    config = dataclasses.replace(config, roles=config.roles | {"server": server})
    world = World(config, random.Random(0))
    world.dice.uniform = lambda _, most: 0.7 * most  # so the server takes 1.4 s
    world.start(0)
    world.at(second_node_at, world.start, 1)
    assert {report.state for report in final_reports(world)} == {"succeeded"}
