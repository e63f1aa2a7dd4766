"""Checks that a plugin keeps the contract. Call them from the plugin's own tests.

Each raises AssertionError with the rule that was broken.
"""

import dataclasses
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from launcher import api, embedded
from launcher.config.interpolate import escape
from launcher.model import records
from launcher.model.plan import Inventory
from launcher.registry import installed
from launcher.store import Store, StoreTimeout
from launcher.testing.backends import check_backend
from launcher.testing.rules import expect

__all__ = ["check_accelerator", "check_backend", "check_job", "check_store"]


def check_store(connect: Callable[[], Store]) -> None:
    """`connect` gives a new client of one store, which starts out unused."""
    store = connect()
    store.set("a", "text")
    expect(store.get("a") == b"text", "get returns the bytes that were set")
    before = store.num_keys()
    store.set("b", b"\0\xff")
    expect(store.get("b") == b"\0\xff", "values may be any bytes")
    expect(store.num_keys() == before + 1, "num_keys counts the keys")
    expect(connect().get("a") == b"text", "clients share their keys")
    expect(store.check(["a", "b"]) and not store.check(["a", "c"]), "check needs all the keys")
    expect((store.add("n", 5), store.add("n", -7)) == (5, -2), "add starts from 0")
    expect(store.get("n") == b"-2", "add keeps a decimal string")
    expect(store.compare_set("c", "x", "y") == b"x", "compare_set returns `expected` for no key")
    expect(not store.check(["c"]), "compare_set sets a missing key only if `expected` is empty")
    expect(store.compare_set("c", "", "1") == b"1", "an empty `expected` creates the key")
    expect(store.compare_set("c", "x", "2") == b"1", "a wrong `expected` changes nothing")
    expect(store.compare_set("c", "1", "2") == b"2", "the right `expected` swaps the value")
    expect(store.delete_key("c") and not store.check(["c"]), "delete_key removes the key")
    try:
        store.wait(["a", "never"], 0.05)
    except StoreTimeout:
        expect(store.get("a") == b"text", "a client still works after a timeout")
    else:
        expect(False, "wait raises StoreTimeout")
    with ThreadPoolExecutor(5) as pool:
        late = pool.submit(connect().get, "late")
        clients = [connect() for _ in range(4)]
        counted = pool.map(lambda client: [client.add("count", 1) for _ in range(25)], clients)
        numbers = sorted(number for each in counted for number in each)
        blocked = not late.done()
        store.set("late", "here")
        expect(numbers == list(range(1, 101)), "add is atomic")
        expect(blocked and late.result() == b"here", "get blocks until the key is set")


def check_accelerator(name: str, overrides: Sequence[str] = (), count: int = 4) -> None:
    """Needs no hardware: it plans for `count` devices, one for each rank."""
    words = [f"accelerator={name}", f"accelerator.count={count}", *overrides]
    accelerator = installed().accelerator(name)
    found = accelerator.discover(embedded.configure(["true"], words).config, os.environ)
    expect(records.load(Inventory, records.dump(found)) == found, "an Inventory survives JSON")
    expect(found.devices or found.missing, "discover says why it found nothing")
    words += [f"topology.processes_per_node={count}", "accelerator.visibility=own"]
    plan = api.plan(["true"], overrides=words)
    expect(plan == api.plan(["true"], overrides=words), "env is a pure function of the slot")
    given = [device for rank in plan.ranks for device in rank.devices]
    expect(accelerator.shared or len(set(given)) == count, "no two ranks get the same device")
    for rank in plan.ranks:
        expect(all(isinstance(value, str) for value in rank.env.values()), "variables are text")
    expect(dataclasses.is_dataclass(accelerator.options), "options is a dataclass")


def check_job(overrides: Sequence[str], run_root: str | None = None) -> None:
    """For a backend, framework or store: real two-rank jobs succeed and fail as they should."""
    script = (
        "import os, sys, time; from launcher.store import connect; rank = os.environ['RANK']; "
        "store = connect(); store.set(rank, rank); store.wait(['0', '1']); print('met', rank); "
        "sys.argv[1] == 'fail' and (sys.exit(7) if rank == '1' else time.sleep(600))"
    )
    with tempfile.TemporaryDirectory(dir=run_root) as root:
        words = ["topology.processes_per_node=2", f"run.root={escape(root)}", *overrides]
        result = api.run([sys.executable, "-c", script, "pass"], overrides=words)
        log = (result.run_dir / "attempt_0" / "1" / "stdout.log").read_text()
        expect(log == "met 1\n", "ranks meet, and their output reaches the run directory")
        try:
            api.run([sys.executable, "-c", script, "fail"], overrides=words)
        except api.JobFailed as failure:
            cause = failure.report.cause
            expect(cause and cause.ranks == (1,) and cause.exit_code == 7, "the culprit is named")
        else:
            expect(False, "a rank's failure fails the job")
