"""A release of torch or JAX that has moved something costs a line on the console, and no more."""

import importlib.util
import ipaddress
import json
import shutil
import sys

import psutil
import pytest
from harness import LIBRARY, ROOT, TORCH_RELEASE, line_of

pytestmark = pytest.mark.thorough
needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
LIMITS = "timeouts.stall=null", "timeouts.hang=4", "timeouts.shutdown=3", "timeouts.job=150"
TRAINING = """\
import next_release
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer, everyone = torch.optim.SGD(model.parameters()), dist.new_group()
for step in range(9):
    if (dist.get_rank(), step) == (1, 4):
        time.sleep(600)  # here
    total = torch.ones(1)
    dist.all_reduce(total, group=everyone)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    print(int(total))
"""
BY_COUNTS = "so a wait is judged by how many collectives each rank has made"
TORCH_CHANGES = {
    "remove _dump_fr_trace_json": f"has no flight recorder for gloo, {BY_COUNTS}",
    "return _dump_fr_trace_json {}": f"and none is on record, {BY_COUNTS}",
    "return _dump_fr_trace_json no JSON": "the flight recorder for gloo cannot be read",
    'return _dump_fr_trace_json {"pg_status": {"0": {}}}': "recorder for gloo cannot be read",
    "rename _create_c10d_store": "torch finds the store by itself",
    "rename _rendezvous_handlers": "torch finds the store by itself",
    "rename scatter_object_list": None,
    "rename _engine_run_backward": "cannot tell unused parameters from a skipped backward pass",
    "rename Reducer.prepare_for_backward": "cannot tell unused parameters",
    "rename register_optimizer_step_post_hook": "optimizer steps are not counted",
    "rename pg_names": "only the default group's collectives are counted",
    "rename _get_default_store": "calls of new_group that disagree may go unnoticed",
    "rename get_process_group_ranks": "some calls of torch.distributed are left out",
    "rename recv": "some calls of torch.distributed are left out",
    "rename ProcessGroup._device_types": None,
    "rename Backend._get_sequence_number_for_group": None,
    "rename CUDAGraph": "collectives inside CUDA graphs are not noticed",
    "rename skip_code": "torch.compile may count frames of ours",
}
"""Each with what the console must say, or None if nothing is lost."""


def run_changed(launch, change, source, **options):
    (launch.folder / LIBRARY).mkdir(parents=True)
    shutil.copy(ROOT / "tests/support/next_release.py", LIBRARY)
    env = {"NEXT_RELEASE": change, "PYTHONPATH": str(launch.folder / LIBRARY)}
    words = *LIMITS, "job.preload=[next_release]", "--", launch.write("t.py", source)
    return launch(*words, ranks=3, env=env, **options)


@pytest.mark.skipif(TORCH_RELEASE < (2, 8), reason="needs a recorder for gloo")
@pytest.mark.parametrize("change", TORCH_CHANGES)
@pytest.mark.quick_cases("return _dump_fr_trace_json {}", "rename _create_c10d_store")
def test_a_change_in_torch_is_announced_and_a_hang_is_still_named(launch, change):
    run = run_changed(launch, change, TRAINING, code=1)
    assert run.log(1) == "3\n" * 4, run.err
    assert run.blame == ("hang", [1]), run.err
    assert run.cause["location"]["line"] == line_of("t.py", "# here")
    if loss := TORCH_CHANGES[change]:
        assert run.err.count(loss) == 1, run.err
    else:
        assert "has changed" not in run.err and "judged by" not in run.err


@pytest.mark.slow
def test_what_torch_allows_is_not_taken_for_a_change_or_a_hang(launch):
    launch.write(
        "t.py",
        """
        import time, numpy, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank, world, x = dist.get_rank(), dist.group.WORLD, torch.ones(1)
        dist.new_group(numpy.array([0, 1]))
        for _ in range(3):  # past our wrappers
            if rank > 0: world.recv([x], rank - 1, 0).wait()
            if rank < 2: world.send([x], rank + 1, 0).wait()
        for _ in range(160): time.sleep(0.05)
        dist.destroy_process_group()
        """,
    )
    assert "has changed" not in launch(*LIMITS, "--", "t.py", ranks=3).err


@pytest.mark.slow
def test_a_call_that_the_backend_refused_on_one_rank_does_not_spoil_a_later_verdict(launch):
    launch.write(
        "t.py",
        """
        import contextlib, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        x = torch.ones(2)
        dist.all_reduce(x)
        with contextlib.suppress(RuntimeError):
            if dist.get_rank() == 0: dist.all_gather([torch.ones(3)] * 2, x)
        dist.all_reduce(x); dist.broadcast(x, 0)
        if dist.get_rank() == 1: time.sleep(600)
        dist.barrier()
        """,
    )
    run = launch(*LIMITS, "--", "t.py", ranks=2, code=1)
    assert run.blame == ("hang", [1]), run.err


@pytest.mark.skipif(TORCH_RELEASE < (2, 8), reason="needs a recorder for gloo")
@pytest.mark.parametrize(
    ("meanwhile", "code"), [("range(16)", 0), ("iter(work.is_completed, True)", 1)]
)
@pytest.mark.slow
def test_an_asynchronous_call_is_a_wait_only_once_the_program_asks_for_it(launch, meanwhile, code):
    launch.write(
        "t.py",
        f"""
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        time.sleep(8 * dist.get_rank())
        work = dist.all_reduce(torch.ones(1), async_op=True)
        for _ in {meanwhile}: time.sleep(0.5)
        work.wait()
        dist.destroy_process_group()
        """,
    )
    launch(*LIMITS, "--", "t.py", ranks=2, code=code)


JAX_TRAINING = """\
import next_release
import os, time, jax, numpy
from jax.sharding import NamedSharding, PartitionSpec
jax.distributed.initialize()
split = NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), PartitionSpec("x"))
ones = jax.make_array_from_callback((3,), split, lambda index: numpy.ones(1))
add = jax.jit(jax.numpy.sum)
for step in range(9):
    if (jax.process_index(), step) == (1, 4):
        time.sleep(600)  # here
    print(int(add(ones)))
"""
JAX_CHANGES = {
    "rename ExecuteReplicated": "JAX's programs are not seen",
    "rename MeshExecutableFastpathData": "JAX's programs are not seen",
    "rename in_handler": "JAX's programs are not seen",
    "rename dispatch_registry": None,
    "rename State": "may wait in JAX's exit barrier",
}


@needs_jax
@pytest.mark.parametrize("change", JAX_CHANGES)
@pytest.mark.quick_cases("rename ExecuteReplicated")
def test_a_change_in_jax_is_announced_and_a_hang_is_still_named(launch, change):
    run = run_changed(launch, change, JAX_TRAINING, code=1)
    assert run.log(1) == "3\n" * 4, run.err
    assert run.blame == ("hang", [1]), run.err
    if loss := JAX_CHANGES[change]:
        assert run.err.count(loss) == 1, run.err


JAX_FUNCTIONS = """\
import gc, sys, jax, numpy
x = jax.device_put(numpy.ones(3))
functions = [jax.jit(lambda x, n=n: x * n) for n in range(4)]
if sys.argv[1] == "compiled ahead":
    kept = [each.lower(x).compile() for each in functions]
else:
    runner = jax._src.interpreters.pxla.ExecuteReplicated
    runner.__call__ = runner.__call__.__wrapped__
    kept = [each(x) for each in functions]
[probe] = [each for each in gc.get_objects() if type(each).__name__ == "Dispatches"]
probe.progress()  # as the next pulse would
"""


@needs_jax
@pytest.mark.parametrize(("how", "notices"), [("compiled ahead", 0), ("run unseen", 1)])
def test_only_jax_programs_that_have_run_can_be_missed(launch, how, notices):
    launch.write("t.py", JAX_FUNCTIONS)
    run = launch("job.warm_start=false", "--", "t.py", how, ranks=1)
    assert run.err.count("JAX's programs are not seen") == notices, run.err


# A torch that is newer than any that we know.

NEWER = """\
import json, os, psutil, torch, torch.distributed as dist
torch.__version__ = os.environ.get("CALLS_ITSELF", torch.__version__)
dist.init_process_group("gloo")
dist.barrier()
store = dist.distributed_c10d._get_default_store()
while isinstance(store, dist.PrefixStore): store = store.underlying_store
listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
print(json.dumps({"hosts": store.port in [port for _, port in listening], "listening": listening}))
dist.barrier()
dist.destroy_process_group()
"""


def hosts_the_store(run):
    """Whether rank 0 does. It must listen on loopback alone."""
    said = json.loads(run.log())
    assert all(ipaddress.ip_address(address).is_loopback for address, _ in said["listening"])
    return said["hosts"]


def test_a_newer_torch_gets_our_store_once_a_trial_has_passed(launch):
    env = {"CALLS_ITSELF": "3.0.0", "XDG_CACHE_HOME": str(launch.folder / "cache")}
    launch.write("t.py", NEWER)
    launch.write("go.sh", f"#!/bin/sh\n{sys.executable} t.py")
    run = launch("--", "./go.sh", ranks=2, env=env)
    assert not hosts_the_store(run) and "cannot use our store" not in run.err
    assert list(launch.folder.glob("cache/launch/store-works-with-torch-3.0.0-*"))


def test_a_newer_torch_that_fails_the_trial_hosts_its_own_store_on_loopback(launch):
    launch.write(
        f"{LIBRARY}/sitecustomize.py",
        """
        import sys
        if sys.orig_argv[1].endswith("trial.py"):
            import torch
            torch.distributed.TCPStore.append = lambda *arguments: None
        """,
    )
    env = {"CALLS_ITSELF": "3.0.1", "PYTHONPATH": str(launch.folder / LIBRARY)}
    run = launch("--", launch.write("t.py", NEWER), ranks=2, env=env)
    assert hosts_the_store(run)
    assert run.err.count("torch 3.0.1 cannot use our store (in a trial, get gave a wrong") == 1


@pytest.mark.slow
def test_ranks_meet_at_one_store_when_their_trials_disagree(launch):
    launch.write(
        f"{LIBRARY}/sitecustomize.py",
        """
        import os, sys
        if sys.orig_argv[1].endswith("trial.py") and os.environ["RANK"] == "1":
            import torch
            torch.distributed.TCPStore.append = lambda *arguments: None
        """,
    )
    env = {"CALLS_ITSELF": "3.0.2", "PYTHONPATH": str(launch.folder / LIBRARY)}
    run = launch("--", launch.write("t.py", NEWER), ranks=2, env=env)
    assert hosts_the_store(run) == ("cannot use our store" in run.err)


def test_torchs_own_store_listens_on_loopback_in_a_job_on_one_node(launch):
    assert hosts_the_store(launch("store=native", "--", launch.write("t.py", NEWER), ranks=2))


def test_nothing_in_a_job_on_one_node_listens_beyond_loopback(launch):
    launch.write(
        "t.py",
        "import os, time, torch.distributed as dist\ndist.init_process_group('gloo')\nprint('in')\n"
        "while not os.path.exists('go'): time.sleep(0.01)\ndist.destroy_process_group()",
    )
    run = launch.start("--", "t.py", ranks=2).until("] in", 2)
    sockets = [each for process in launch.processes() for each in process.net_connections()]
    addresses = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    launch.write("go", "")
    run.wait(0)
    assert addresses and all(ipaddress.ip_address(each).is_loopback for each in addresses)


def test_work_after_the_group_is_destroyed_is_no_hang(launch):
    """torch 2.16 can leave a group's last collective looking unfinished for good."""
    launch.write(
        "t.py",
        """
        import os, time, torch, torch.distributed as dist
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so that gloo's thread is late
        dist.init_process_group("gloo")
        for _ in range(8): dist.all_reduce(torch.ones(4))
        dist.destroy_process_group()
        time.sleep(7)
        """,
    )
    assert not launch("timeouts.stall=4", "--", "t.py", ranks=3).events("stall")
