"""The client and the relay, through schedules of lost links, bad replies and killed commands."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from simulated_clients import Wire, World

from launcher.client import copies, create, run, scheduler
from launcher.client.contact import Contact
from launcher.model.job import Status
from launcher.model.protocol import Cancel
from launcher.runs import code

ROUNDS = int(os.environ.get("SIMULATION_ROUNDS", 60))


@pytest.fixture
def play(monkeypatch):
    monkeypatch.setattr(code, "state", lambda *_, **__: {})  # which would run git each time
    monkeypatch.setattr(create, "for_a_rerun", lambda job: "")

    def play(seed):
        folder = tempfile.mkdtemp(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
        try:
            World(seed, Path(folder), os.getpid()).play()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        finally:
            shutil.rmtree(folder)

    return play


@pytest.mark.timeout(0)
@pytest.mark.parametrize("part", range(3))
def test_no_schedule_breaks_a_rule(play, part):
    for seed in range(part * ROUNDS, (part + 1) * ROUNDS):
        play(seed)


def one_failed_fetch_counts_as_done(patch):
    holds_nothing = Contact.holds_nothing.fget
    patch(Contact, "holds_nothing", property(lambda node: holds_nothing(node) or node.failures > 0))
    patch(Contact, "is_out_of_reach", lambda node, now: node.failures > 0)


def a_failed_call_means_that_the_job_is_gone(patch):
    status = scheduler.Scheduler.status.fget
    gone = Status("ended", "the scheduler does not know it")
    patch(
        scheduler.Scheduler,
        "status",
        property(lambda self: gone if self.said.state == "unknown" else status(self)),
    )


def one_stale_reply_is_believed(patch):
    patch(scheduler, "_TO_BE_SURE", 0)


def a_cancel_is_sent_once(patch):
    send, have_sent = Wire.send, set()

    def send_a_cancel_only_once(wire, message):
        if isinstance(message, Cancel):
            if wire.world in have_sent:
                return
            have_sent.add(wire.world)
        send(wire, message)

    patch(Wire, "send", send_a_cancel_only_once)


def a_cancel_ends_with_its_command(patch):
    patch(run.Run, "_look_for_a_cancel", lambda self: None)


def looking_cleans_up(patch):
    observe = run.Run.observe

    def observe_and_collect(self):
        if observe(self).has_ended:
            self.collect()
        return self.state

    patch(run.Run, "observe", observe_and_collect)


def each_client_appends_what_it_gets(patch):
    def write_chunk(self, chunk, node):
        (self.run.path / chunk.name).parent.mkdir(parents=True, exist_ok=True)
        with (self.run.path / chunk.name).open("ab") as file:
            file.write(chunk.data)

    patch(copies.Copies, "write_chunk", write_chunk)


def clients_do_not_see_each_others_events(patch):
    write_events = copies.Copies.write_events

    def blindly(self, *arguments):
        if self.written:
            self.read_up_to = self.run.read_events()[1]
        write_events(self, *arguments)

    patch(copies.Copies, "write_events", blindly)


FAULTS = {
    one_failed_fetch_counts_as_done: "uncollected logs were deleted|a line was lost",
    a_failed_call_means_that_the_job_is_gone: "is said to have",
    one_stale_reply_is_believed: "is said to have|ended unasked",
    a_cancel_is_sent_once: "never came",
    a_cancel_ends_with_its_command: "never came",
    looking_cleans_up: "a command that only looks",
    each_client_appends_what_it_gets: "a line was lost or doubled|uncollected",
    clients_do_not_see_each_others_events: "an event was lost, doubled",
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_the_simulation_finds_a_fault_that_is_put_back(play, monkeypatch, fault):
    fault(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=FAULTS[fault]):
        for seed in range(1000):
            play(seed)
