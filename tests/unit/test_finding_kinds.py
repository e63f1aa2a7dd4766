"""Each kind of finding, from made-up samples: what it finds, and what it must leave alone."""

import dataclasses
import random
from unittest.mock import Mock

import pytest

from launcher.diagnosis.findings import history, step_time, waits_for_data
from launcher.diagnosis.findings.history import Seen
from launcher.diagnosis.findings.kinds import DISPROOFS, KINDS
from launcher.model import samples as s
from launcher.model.evidence import Error, Frame, Location, RankEvidence
from launcher.model.findings import FindingKind
from launcher.model.live import Pace, Step
from launcher.node.inspect import exhaustion
from launcher.node.inspect.workers import summed_up
from launcher.worker.periods import COMPUTING
from launcher.worker.sampler import Sampler

MB = 10**6


def rank(number, spent=lambda second: {}, seconds=20, **facts):
    periods = tuple(s.Period(at, at + 1, 10, **spent(at)) for at in range(seconds))
    return s.Samples(number, periods, steps=10 * seconds, **facts)


def seen(*ranks, tensors=(), **more):
    hosts = {each.rank: "host" for each in (*ranks, *tensors)}
    return Seen(hosts, {r.rank: r for r in ranks}, {t.rank: t for t in tensors}, **more)


def found(*ranks, **more):
    findings = filter(None, (find(seen(*ranks, **more)) for find in KINDS.values()))
    return {each.kind: each.ranks for each in findings}


def test_the_config_knows_every_kind():
    assert set(KINDS) == set(FindingKind.__args__) and not found()


def test_ranks_have_never_joined_only_if_none_has():
    assert found(rank(0, is_alone=True), rank(1, is_alone=True)) == {"never_joined": (0, 1)}
    assert not found(rank(0, is_alone=True), rank(1, is_alone=True), rank(2))
    assert not found(rank(0, is_alone=True))
    early = [rank(number, seconds=1, is_alone=True) for number in (0, 1)]
    assert not found(*early, is_over=True) and found(*early, has_succeeded=True)


def test_one_long_wait_for_data_is_no_finding_and_one_in_each_epoch_is():
    assert not found(rank(0, lambda at: {"data": 5 <= at < 14}, seconds=60))
    assert found(rank(0, lambda at: {"data": at % 20 < 9}, seconds=80)) == {"waits_for_data": (0,)}


@pytest.mark.parametrize(("busy", "is_found"), [(0.95, False), (0.5, True), (None, False)])
def test_a_host_may_load_while_its_device_works(busy, is_found):
    loading = rank(0, lambda _: {"data": 0.4}, is_on_a_device=True, device_busy=busy)
    assert bool(found(loading)) == is_found


@pytest.mark.parametrize(("peers_worker", "ranks"), [(0.99, (0, 1)), (0.1, (0,))])
def test_a_rank_whose_workers_are_as_slow_is_named_too(peers_worker, ranks):
    first = rank(0, lambda _: {"data": 0.8}, worker_count=1, workers=s.Workers(19, 1.0))
    peer = rank(1, lambda _: {"waiting": 0.8}, worker_count=1, workers=s.Workers(19, peers_worker))
    assert found(first, peer) == {"waits_for_data": ranks}
    is_excused = waits_for_data.may_only_be_first_to_wait(seen(first, peer), 0, 0.8, 15)
    assert is_excused == (len(ranks) == 2)


@pytest.mark.parametrize("count", [1, 0], ids=["in_an_epoch", "after_it"])
@pytest.mark.parametrize(("peers_wait", "is_excused"), [(0.4, True), (0.16, False)])
def test_a_rank_is_no_straggler_if_its_peer_waits_for_data_too(count, peers_wait, is_excused):
    facts = {"worker_count": count, "had_workers_at": 19}
    first = rank(0, lambda _: {"data": 0.7}, workers=s.Workers(19, 1.0), **facts)
    peer = rank(1, lambda _: {"data": peers_wait}, workers=s.Workers(19, 0.75), **facts)
    assert waits_for_data.may_only_be_first_to_wait(seen(first, peer), 0, 0.26, 15) == is_excused


def test_workers_that_ended_long_ago_excuse_no_straggler():
    facts = {"had_workers_at": 3, "workers": s.Workers(2, 1.0)}
    ranks = rank(0, lambda _: {"data": 0.7}, **facts), rank(1, **facts)
    assert not waits_for_data.may_only_be_first_to_wait(seen(*ranks), 0, 0.6, 15)


LOADER, SHARER = "/v/torch/utils/data/dataloader.py", "/lib/multiprocessing/resource_sharer.py"


@pytest.mark.parametrize(
    ("files", "is_for_memory"),
    [([LOADER, SHARER], True), ([SHARER], False), ([LOADER, "db.py"], False), (["db.py"], False)],
)
def test_a_worker_that_is_killed_for_memory_while_it_hands_over_a_batch(files, is_for_memory):
    frames = tuple(Frame(file, 9, "load") for file in ("train.py", *files))
    error = Error("ConnectionResetError", "[Errno 104] Connection reset by peer", frames)
    noted = exhaustion.noted(RankEvidence(1, "host", error=error), None, None)
    assert noted.out_of_memory == is_for_memory


def test_steps_after_a_sample_that_has_ended_a_period_are_counted():
    sent, pacer = [], Mock(**{"training_steps.return_value": 99})
    sampler = Sampler(lambda kind, **facts: sent.append(facts["steps"]), lambda: None)
    sampler.pacer, sampler.due_at, sampler.sampled_at = pacer, 3, 2
    sampler.periods.add(1, 1, 1, COMPUTING, None)
    sampler.send_period()
    pacer.training_steps.return_value = 100
    sampler.send_period()
    sampler.send_period()
    assert sent == [99, 100]


def test_a_workers_line_is_inside_its_fetch_and_not_in_the_stack_that_it_was_forked_with():
    forked = "<module> (/p/train.py:9)\n_worker_loop (/v/site-packages/worker.py:3)"
    loading = f"{forked}\nfetch (/v/site-packages/fetch.py:5)\n__getitem__ (/p/data.py:4)"
    look = summed_up({forked: 10, loading: 30}, "fetch.py", 1)
    assert look == s.Workers(1, 0.75, Location("/p/data.py", 4, "__getitem__"))


def test_collections_that_take_turns_add_up_and_those_that_coincide_do_not():
    def ranks(apart):
        for number in range(8):
            starts = [at + number * apart for at in range(20)]
            pauses = tuple(s.Pause(start, start + 0.04) for start in starts)
            yield rank(number, lambda _: {"collecting": 0.04, "waiting": 0.3}, pauses=pauses)

    assert found(*ranks(apart=0.1)) == {"garbage_collection": tuple(range(8))}
    assert not found(*ranks(apart=0))


@pytest.mark.parametrize(
    ("size", "is_found"),
    [
        (lambda at: 30 * at, True),
        (lambda at: 30 * at + 400 * (at % 2), True),
        (lambda at: min(200 * at, 1000), False),
        (lambda at: 1000 * (at > 10), False),
        (lambda at: 100 * (at % 6), False),
        (lambda at: at, False),
    ],
    ids=["leak", "leak with swings", "warm-up", "one jump", "sawtooth", "too little"],
)
def test_memory_grows_only_if_it_keeps_growing(size, is_found):
    growing = rank(0, lambda at: {"memory": MB * size(at)}, room=10_000 * MB)
    assert bool(found(growing)) == is_found


def test_many_ranks_of_one_thread_are_not_too_many_threads():
    crowded = {"delay": 0.7, "runnable": 1.2}
    assert not found(*(rank(n, lambda _: crowded, threads=2, cores=2) for n in range(16)))
    spinning = [
        rank(n, lambda _: {"delay": 0.7, "runnable": 9}, threads=16, cores=2) for n in (0, 1)
    ]
    assert found(*spinning) == {"too_many_threads": (0, 1)}


def working(busy_in, delay=0, count=4):
    """`busy_in(rank, step)` is in seconds, of steps that take 0.1."""
    ranks, paces = [], []
    for number in range(count):
        works = tuple(s.Work(step, 0.1, busy_in(number, step), 16) for step in range(80))
        ranks.append(rank(number, lambda _: {"delay": delay}, works=works))
        paces.append(Pace(number, (), groups=("all",)))
    return found(*ranks, paces=paces)


def test_work_is_uneven_only_if_the_slowest_changes():
    assert working(lambda n, step: 0.1 if n == step % 4 else 0.03) == {"uneven_work": (0, 1, 2, 3)}
    assert not working(lambda n, step: 0.1 if n == 2 else 0.03)
    assert not working(lambda n, step: 0.1 if n == step % 4 else 0.03, delay=0.4)


@pytest.mark.parametrize("count", [2, 8, 256])
def test_the_noise_of_sampling_is_no_uneven_work(count):
    dice = random.Random(count)
    assert not working(lambda *_: sum(dice.random() < 0.4 for _ in range(16)) / 160, count=count)


def test_uneven_work_is_found_from_what_devices_have_timed():
    def pace(number):
        steps = (Step(at, at + 1, 1 if at % 3 == number else 0.3) for at in range(50))
        return Pace(number, tuple(steps), groups=("all",))

    ranks = (rank(number, is_on_a_device=True) for number in range(3))
    assert found(*ranks, paces=[*map(pace, range(3))]) == {"uneven_work": (0, 1, 2)}


def replicas(*totals, moment=lambda rank, at: (at,)):
    """Each of `totals` is a rank's, at one moment after another."""
    members = f"0-{len(totals) - 1}"
    return [
        s.Tensors(n, replicas=tuple(
            s.Replica(members, moment(n, at), {"w": (total, 10.0)}) for at, total in enumerate(own)
        ))
        for n, own in enumerate(totals)
    ]  # fmt: skip


def test_replicas_must_differ_twice_in_a_row_by_more_than_rounding_and_at_the_same_moments():
    assert found(tensors=replicas([1, 2], [1, 2], [3, 4])) == {"replicas_differ": (2,)}
    assert not found(tensors=replicas([1, 2, 3], [5, 2, 7]))
    assert not found(tensors=replicas([1, 2], [1.00001, 2.00001]))
    assert not found(tensors=replicas([1, 2], [3, 4], moment=lambda rank, at: (at, rank)))


def fed(inputs, loss=lambda rank: 1.0, needs_equal_losses=False):
    def feeding(number):
        batches = tuple(s.Batch(at, str(inputs(number, at)), loss(number)) for at in range(16))
        return s.Feeding("0-2", batches, needs_equal_losses)

    return found(tensors=[s.Tensors(number, feeding(number)) for number in range(3)])


def test_the_same_data_is_found_unless_it_is_constant_or_is_divided_inside_the_model():
    assert fed(lambda rank, at: (rank == 1, at)) == {"same_data": (0, 2)}
    assert not fed(lambda rank, at: "ones")
    assert not fed(lambda rank, at: at, loss=float, needs_equal_losses=True)


def test_a_nan_is_traced_to_the_first_trouble_since_the_weights_were_finite():
    damage = s.Damage(40, 32, ("w",))
    overflow, first, later = (s.Trouble(at, at, "gradient") for at in (12, 35, 36))
    ranks = [s.Tensors(0, troubles=(overflow, later)), s.Tensors(1, troubles=(first,))]
    assert not found(tensors=ranks, is_over=True)
    damaged = [dataclasses.replace(each, damage=damage) for each in ranks]
    assert found(tensors=damaged) == {"not_finite": (1,)}
    assert not found(tensors=[damaged[0], s.Tensors(1)], now=1)  # the other may yet tell


def test_a_long_run_is_remembered_whole_in_few_periods_with_the_latest_in_detail():
    kept = None
    for at in range(3000):
        kept = history.extended(kept, s.Samples(0, (s.Period(at, at + 1, 4, data=0.25),)))
    assert len(kept.periods) < 100 and kept.periods[-8].start == 2992
    timed = step_time.of([kept])
    assert (timed.seconds, timed.data, timed.computing) == (0.25, 0.25, 0.75)


def test_memory_that_has_levelled_off_and_ranks_that_have_joined_disprove_their_findings():
    filling = rank(0, lambda at: {"memory": 50 * MB * min(at, 10)}, seconds=10)
    finding = KINDS["memory_grows"](seen(filling))
    assert not DISPROOFS["memory_grows"](seen(filling), finding)
    full = rank(0, lambda at: {"memory": 50 * MB * min(at, 10)}, seconds=30)
    assert DISPROOFS["memory_grows"](seen(full), finding) and not found(full)
    assert DISPROOFS["never_joined"](seen(rank(0)), finding)


def test_steps_of_random_lengths_are_uneven_work():
    dice = random.Random(0)
    assert working(lambda *_: dice.choice([0.007, 0.013, 0.027, 0.1]), count=4)
