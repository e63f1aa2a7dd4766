import signal
import socket
from pathlib import Path

import pytest
from harness import line_of, wait_until

SUM = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank())
dist.all_reduce(total)
print("sum", int(total), "on node", os.environ["GROUP_RANK"], os.environ["GLOO_SOCKET_IFNAME"])
while os.path.exists("loop"):
    dist.barrier()
    time.sleep(0.05)
    if os.path.exists(f"fail{dist.get_rank()}"):
        raise ValueError("bad batch")  # here
"""


def verdict(run):
    return run.err[run.err.index("launch: failed") :].split("  logs")[0]


@pytest.mark.parametrize(
    ("endpoint", "hosts"),
    [
        ("10.88.0.1:29500", ("", "")),
        ("[fd88::1]:29500", ("", "")),
        ("h1:29500", ("127.0.1.1 h1", "10.88.0.1 h1\n127.0.1.1 h2")),
        ("h1:29500", ("", "10.88.0.1 h1")),
        ("./meet", ("", "")),
    ],
    ids=["ipv4", "ipv6", "name is loopback", "name is unknown", "file"],
)
@pytest.mark.quick_cases("ipv4", "file")
def test_nodes_of_different_sizes_meet_in_any_order(launch, network, endpoint, hosts):
    launch.write("t.py", SUM)
    store = "store=file" if "/" in endpoint else "store=tcp"
    words = ["topology.nodes=2", f"store.endpoint={endpoint}", store, "--", "t.py"]
    second = launch.start(
        "topology.node_rank=1", *words, ranks=1, before=network.on(2, hosts[1])
    ).until("waiting for")
    first = launch.start(*words, ranks=2, before=network.on(1, hosts[0]))
    assert first.wait(0).out.count("sum 3 on node 0 eth0") == 2
    assert second.wait(0).out == "[rank 2] sum 3 on node 1 eth0\n"
    assert first.outcome == second.outcome and not list(Path().glob("meet*"))


def test_every_node_prints_the_same_verdict(launch, network):
    launch.write("t.py", SUM)
    Path("loop").touch()
    Path("fail2").touch()
    words = ["topology.nodes=2", "store.endpoint=10.88.0.1:29500", "--", "t.py"]
    runs = [launch.start(*words, ranks=2, before=network.on(number)) for number in (1, 2)]
    first, second = (run.wait(1) for run in runs)
    assert first.blame == ("exception", [2]) and first.cause["hosts"] == ["h2"]
    assert first.cause["location"]["line"] == line_of("t.py", "# here")
    assert verdict(first) == verdict(second)


def test_a_link_that_goes_down_is_node_lost_on_both_sides(launch, network):
    launch.write("t.py", SUM)
    Path("loop").touch()
    words = [
        "topology.nodes=2",
        "store.endpoint=10.88.0.1:29500",
        "timeouts.heartbeat=3",
        "--",
        "t.py",
    ]
    runs = [launch.start(*words, before=network.on(number)) for number in (1, 2)]
    runs[1].until("sum")
    network.ip("hub", "link set h2 down")
    assert runs[0].wait(1).blame == ("node_lost", [1]) and runs[0].cause["hosts"] == ["h2"]
    assert runs[1].wait(1).blame == ("node_lost", [0]) and "hosts the store" in runs[1].err


def test_a_host_that_does_not_resolve(launch, network):
    run = launch(
        "topology.nodes=2",
        "store.endpoint=nobody:1",
        "timeouts.init=1",
        "--",
        "true",
        before=network.on(1),
        code=2,
    )
    assert "nobody does not resolve" in run.err


@pytest.mark.slow
def test_a_name_that_resolves_only_later(launch, network):
    words = ["topology.nodes=2", "store.endpoint=head:29500", "--", "true"]
    late = launch.start(*words, before=network.on(2)).until("does not resolve yet")
    with next(Path().glob("tmp*/h")).open("a") as hosts:
        hosts.write("10.88.0.1 head\n")
    assert launch(*words, before=network.on(1, "10.88.0.1 head")) and late.wait(0)


@pytest.mark.slow
def test_jax_across_nodes(launch, network):
    words = ["+recipe=jax_cpu", "topology.nodes=2", "store.endpoint=10.88.0.1:29500"]
    runs = [launch.start(*words, ranks=1, before=network.on(number)) for number in (1, 2)]
    assert "process 1 has 2 of 4 devices" in runs[1].wait(0).out and runs[0].wait(0)


def test_nodes_that_do_not_fit_are_told_and_the_job_waits_on(node):
    secret = {"LAUNCH_SECRET": "right"}
    host = node(3, "topology.node_rank=0", env=secret).until("missing: nodes 1-2")
    assert "claims node rank 0" in node(3, "topology.node_rank=0", env=secret).wait(2).err
    assert "restart.max is 2" in node(3, "restart.max=2", env=secret).wait(2).err
    assert "secret is not the job's" in node(3).wait(2).err
    for rubbish in (
        b"{" + b"x" * 2**21,
        b'{"type": "knock", "protocol": 1}\n{"type": 1}\n',
        b"{\xff\n",
    ):
        with socket.create_connection(("127.0.0.1", node.port)) as stranger:
            stranger.send(rubbish)
    Path("go").touch()
    others = [node(3, env=secret) for _ in range(2)]
    assert all("size 3" in run.wait(0).out for run in (host, *others))
    assert host.err.count("was refused") == 4
    assert "another version of launch: an earlier version" in host.err


def test_nodes_that_never_come(node):
    run = node(2, "timeouts.init=1").wait(1)
    assert run.cause["kind"] == "start_failed" and "1 of 2 have arrived" in run.cause["summary"]
    assert "nobody answered" in node(2, "timeouts.init=1", "store.serve=false").wait(1).err


def test_nodes_may_share_a_run_directory(node):
    Path("go").touch()
    runs = [node(2, f"topology.node_rank={rank}", run_dir="shared") for rank in (0, 1)]
    assert [run.wait(0).out for run in runs] == ["[rank 0] size 2\n", "[rank 1] size 2\n"]
    assert len(runs[0].events("finished")) == 1


def test_no_clock_starts_on_a_clean_exit(node):
    brief = [f"timeouts.{name}=0.3" for name in ("shutdown", "stall", "hang", "barrier")]
    script = "[ $RANK = 1 ] || { sleep 2; echo saved; }"  # the slow rank is the point
    runs = [node(2, *brief, f"topology.node_rank={rank}", script=script) for rank in (0, 1)]
    assert "saved" in runs[0].wait(0).out and runs[1].wait(0).report["state"] == "succeeded"


def test_an_elastic_job_grows_shrinks_and_outlives_its_first_node(node):
    host = node("1:3", "timeouts.settle=0").until("size 1")
    second = node("1:3").until("size 2")
    host.until("size 2")
    third = node("1:3").until("size 3")
    second.agent().kill()
    second.wait(137)
    host.until("size 2", 2)
    third.send(signal.SIGTERM)
    third.wait(143)
    host.until("size 1", 2)
    last = node("1:3").until("size 2")
    host.agent().kill()
    last.until("now coordinates the job").until("size 1")
    Path("go").touch()
    assert last.wait(0).report["attempts"] == 7 and host.wait(137)


def test_a_lost_node_can_be_replaced(node):
    host = node(2, "restart.max=1").until("waiting for nodes")
    node(2, "restart.max=1").until("size 2").agent().kill()
    wait_until(lambda: host.events("attempt_ended"))
    Path("go").touch()
    assert node(2, "restart.max=1").wait(0).report["attempts"] == 2 and host.wait(0)
