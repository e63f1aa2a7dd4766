import contextlib
import ctypes
import random
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from harness import TORCH_RELEASE, free_port
from hypothesis import given
from hypothesis import strategies as st

from launcher import store
from launcher.store import file, poller, protocol
from launcher.store.base import add_to
from launcher.store.protocol import Query
from launcher.testing.conformance import check_store

LOCAL = "127.0.0.1"


class Torch:
    """torch's store behind our interface: the oracle for the conformance checks."""

    def __init__(self, real):
        self.real = real

    def __getattr__(self, name):
        return getattr(self.real, name)

    def wait(self, keys, timeout=30):
        try:
            self.real.wait(keys, timedelta(seconds=timeout))
        except RuntimeError as error:
            raise store.StoreTimeout(str(error)) from None


def torch_client(port):
    return dist.TCPStore(LOCAL, port, None, False, timedelta(seconds=30))


def torch_server():
    return dist.TCPStore(LOCAL, 0, None, True, wait_for_workers=False)


@pytest.fixture
def our_server(launch):
    """In another process, because torch's client keeps the GIL during some calls."""
    run = launch.start("--", "sh", "-c", "echo port $MASTER_PORT .; exec sleep 600").until(" .")
    yield int(run.out.split()[-2])
    run.process.terminate()


@pytest.mark.parametrize(
    "kind",
    [
        "tcp",
        "file",
        "hash",
        "prefix",
        "native",
        "torch client",
        "torch tcp",
        "torch file",
        "torch hash",
    ],
)
def test_conformance(kind, request):
    with contextlib.ExitStack() as stack:
        native, memory, theirs = torch_server(), store.HashStore(), dist.HashStore()
        ours = stack.enter_context(store.TCPStore(LOCAL, 0, serve=True)).port
        agents = request.getfixturevalue("our_server") if kind == "torch client" else None
        check_store(
            {
                "tcp": lambda: stack.enter_context(store.connect(f"tcp://{LOCAL}:{ours}")),
                "file": lambda: store.connect("file://kv"),
                "hash": lambda: memory,
                "prefix": lambda: store.PrefixStore("p", memory),
                "native": lambda: stack.enter_context(store.TCPStore(LOCAL, native.port)),
                "torch client": lambda: Torch(torch_client(agents)),
                "torch tcp": lambda: Torch(torch_client(native.port)),
                "torch file": lambda: Torch(dist.FileStore("kv", -1)),
                "torch hash": lambda: Torch(theirs),
            }[kind]
        )


def test_this_torch_gets_our_store(launch):
    assert launch.plan("--", launch.write("t.py", "import torch"))["store"] == "tcp"


def test_our_file_store_and_torchs_share_a_file():
    theirs, ours = dist.FileStore("kv", -1), store.FileStore("kv")
    theirs.set("a", "1")
    assert ours.add("a", 2) == 3 and theirs.get("a") == b"3" and ours.num_keys() == 1
    assert ours.delete_key("a") and not theirs.check(["a"])


def waits_in_vain(client, name, args):
    if name == "barrier":
        return args[1] > 1 and not client.check(args[:1])
    if name == "queue_pop":
        return args[1] and not client.queue_len(args[0])
    if name == "get":
        return not client.check(args)
    return name in ("wait", "multi_get") and not client.check(args[0])


@pytest.mark.parametrize("seed", range(3))
def test_every_query_gets_the_answer_that_torchs_server_gives(our_server, seed):
    dice, oracle = random.Random(seed), torch_server()
    clients, used = [torch_client(port) for port in (oracle.port, our_server)], set()
    for _ in range(600):
        key, keys, value = dice.choice("abcd"), dice.sample("abcd", 2), str(dice.randrange(3))
        patient = dice.random() < 0.03  # now and then, wait in vain and cancel
        name, *args = dice.choice(
            [
                ("set", key, value), ("add", key, dice.randint(-3, 3)), ("append", key, value),
                ("compare_set", key, dice.choice(["", "0", "1"]), value), ("check", keys), ("num_keys",),
                ("delete_key", key), ("multi_set", keys, [value, "2"]), ("list_keys",),
                ("get", key), ("wait", keys), ("multi_get", keys), ("barrier", f"gate{key}", 1 + patient),
                ("queue_push", f"q{key}", value), ("queue_pop", f"q{key}", patient), ("queue_len", f"q{key}"),
            ]
        )  # fmt: skip
        if not hasattr(oracle, name):  # older clients have fewer queries
            continue
        if (
            name in ("get", "wait", "multi_get")
            and not patient
            and not clients[0].check([key, *keys])
        ):
            continue
        answers, timeout = [], 0.25 if waits_in_vain(clients[0], name, args) else 30
        for client in clients:
            client.set_timeout(timedelta(seconds=timeout))
            try:
                answer = getattr(client, name)(*args)
                answers.append(sorted(answer) if name == "list_keys" else answer)
            except RuntimeError as error:
                answers.append(type(error))
        assert answers[0] == answers[1], (name, args)
        used.add(name)
    assert len(used) >= (16 if TORCH_RELEASE >= (2, 13) else 11)
    assert len(Query) == 19  # with VALIDATE, PING and CANCEL_WAIT


class Impatient(store.TCPStore):
    """Only once it has connected, for which its server's thread has to get a turn."""

    def _wait_for_workers(self, count):
        self.timeout = 0.05
        super()._wait_for_workers(count)


@pytest.mark.skipif(not hasattr(dist.TCPStore, "barrier"), reason="this torch has no such query")
def test_a_host_waits_for_its_world_as_torchs_does():
    port = free_port()
    with ThreadPoolExecutor() as pool:
        host = pool.submit(store.TCPStore, LOCAL, port, 60, serve=True, world_size=3)
        with store.TCPStore(LOCAL, port, 60, world_size=3):
            assert not host.done()
            join = f"import torch.distributed as d; d.TCPStore('{LOCAL}', {port}, 3, False)"
            subprocess.run([sys.executable, "-c", join], check=True)
            host.result().close()
    with pytest.raises(store.StoreTimeout, match="1 of 2 clients"):
        Impatient(LOCAL, 0, serve=True, world_size=2)


def test_tenants_share_a_server_until_the_last_leaves():
    port = free_port()
    first, second = (store.TCPStore(LOCAL, port, serve=True, multi_tenant=True) for _ in range(2))
    first.set("k", "v")
    first.close()
    assert second.get("k") == b"v"
    second.close()
    with store.TCPStore(LOCAL, port, serve=True) as again:
        assert not again.check(["k"])


def test_a_barrier_releases_everyone(our_server):
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda _: torch_client(our_server).barrier("b", 4), range(4)))
            == [None] * 4
        )


HELLO = protocol.encode(Query.VALIDATE, protocol.MAGIC)


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        b'{"type": "knock"}\n',
        protocol.encode(Query.VALIDATE, 1),
        HELLO + b"\x63",
        HELLO + b"\x01" + protocol.sized(b"/k") + struct.pack("=Q", 2**60),
        HELLO + b"\x06" + struct.pack("=Q", 2**60),
        HELLO + protocol.encode(Query.ADD, b"/text", 1),
        HELLO + protocol.encode(Query.SET, b"/k", b"value")[:-2],
    ],
    ids=range(8),
)
def test_garbage_closes_one_connection_and_nothing_else(data):
    with (
        store.TCPStore(LOCAL, 0, serve=True) as good,
        socket.create_connection((LOCAL, good.port), 30) as bad,
    ):
        good.compare_set("text", "", "abc")  # unlike set, it waits for the server
        bad.sendall(data)
        if data.endswith(b"val"):
            bad.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionResetError):
            assert bad.recv(1) == b""
        assert good.get("text") == b"abc" and good.num_keys() == 1


@pytest.mark.parametrize("epoll", [True, False])
def test_a_large_value(monkeypatch, epoll):
    if not epoll:
        monkeypatch.setattr("launcher.store.server.make_poller", poller.PortablePoller)
    value = random.Random(0).randbytes(20 * 2**20)
    with store.TCPStore(LOCAL, 0, serve=True) as ours:
        ours.set("big", value)
        assert ours.get("big") == value


def test_a_crowd_that_asks_all_at_once_and_a_client_that_leaves_unanswered():
    with store.TCPStore(LOCAL, 0, serve=True) as host, contextlib.ExitStack() as stack:
        host.compare_set("big", "", bytes(2**23))
        crowd = [
            stack.enter_context(socket.create_connection((LOCAL, host.port), 30))
            for _ in range(201)
        ]
        with crowd.pop() as deserter:
            deserter.sendall(HELLO + protocol.encode(Query.GET, b"/big"))
        for client in crowd:
            client.sendall(
                HELLO
                + protocol.encode(Query.ADD, b"/n", 1)
                + protocol.encode(Query.BARRIER, b"/b", 200)
            )
        replies = [stack.enter_context(client.makefile("rb")).read(9) for client in crowd]
        assert sorted(struct.unpack("=qb", reply) for reply in replies) == [
            (n, 0) for n in range(1, 201)
        ]


@given(st.integers(0, 2**63 - 1), st.integers(-(2**63), 2**63 - 1))
def test_counters_wrap_in_64_bits(old, amount):
    assert add_to(b"%d" % old, amount) == ctypes.c_int64(old + amount).value


KEY = st.binary(max_size=5)
QUERIES = st.one_of(
    st.tuples(st.just(Query.SET), KEY, KEY),
    st.tuples(st.just(Query.ADD), KEY, st.integers(-(2**63), 2**63 - 1)),
    st.tuples(st.just(Query.WAIT), st.lists(KEY, max_size=3)),
    st.tuples(st.just(Query.MULTI_SET), st.lists(st.tuples(KEY, KEY), max_size=3)),
    st.tuples(st.just(Query.LIST_KEYS)),
    st.tuples(st.just(Query.GET), KEY),
    st.tuples(st.just(Query.COMPARE_SET), KEY, KEY, KEY),
    st.tuples(st.just(Query.PING), st.integers(0, 2**32 - 1)),
)


@given(st.lists(QUERIES), st.integers(1, 40), st.binary(max_size=60))
def test_the_parser_takes_any_split_and_any_rubbish(queries, size, rubbish):
    data, parser = HELLO + b"".join(protocol.encode(*query) for query in queries), protocol.Parser()
    chunks = [data[at : at + size] for at in range(0, len(data), size)]
    assert [(query, *args) for chunk in chunks for query, args in parser.feed(chunk)] == queries
    with contextlib.suppress(protocol.ProtocolError):
        list(parser.feed(rubbish))
    assert len(parser.buffer) <= len(rubbish) and file.parse(rubbish)[1] <= len(rubbish)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("tcp://localhost?rank=0&world_size=1", "port is missing"),
        ("file://?rank=0&world_size=1", "path is missing"),
        ("tcp://localhost:1?world_size=1", "rank for .* is missing"),
        ("tcp://localhost:1?rank=0", "world_size for .* is missing"),
        ("tpc://localhost:1?rank=0&world_size=1", "unknown scheme"),
        ("tcp://bad..name:1?rank=1&world_size=2", "does not resolve"),
        ("tcp://127.0.0.1:{busy}?rank=0&world_size=1", "in use"),
        ("tcp://127.0.0.1:{busy}?rank=1&world_size=2", "no store answered"),
        ("env://?rank=0&world_size=1", "needs MASTER_ADDR"),
    ],
)
def test_each_bad_endpoint_has_its_own_message(url, message):
    with socket.create_server((LOCAL, 0)) as busy, pytest.raises(store.StoreError, match=message):
        store.rendezvous(url.format(busy=busy.getsockname()[1]), timeout=0.2)


def test_rendezvous_from_the_environment(monkeypatch):
    for name, value in {
        "MASTER_ADDR": LOCAL,
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": 2,
        "RANK": 0,
    }.items():
        monkeypatch.setenv(name, str(value))
    late = threading.Thread(target=lambda: store.rendezvous(rank=1).store.set("from", "one"))
    late.start()
    host, rank, size = store.rendezvous()
    with host:
        assert (host.get("from"), rank, size) == (b"one", 0, 2)
    late.join()


SUM = "t = torch.ones(1); dist.all_reduce(t); print('sum', int(t))\n"


@pytest.mark.parametrize(("kind", "ranks"), [("file", 2), ("native", 2), ("hash", 1)])
def test_an_unchanged_script_meets_at_any_store(launch, kind, ranks):
    launch.write(
        "t.py",
        f"import os, torch, torch.distributed as dist\ndist.init_process_group('gloo')\n{SUM}"
        "store = dist.distributed_c10d._get_default_store()\n"
        "while isinstance(store, dist.PrefixStore): store = store.underlying_store\n"
        "print(type(store).__name__)\ndist.barrier()\nexit(os.environ['LAUNCH_ATTEMPT'] == '0')",
    )
    meet = ["store.endpoint=file://kv dir/x"] * (kind == "file")
    Path("kv dir").mkdir()
    run = launch(f"store={kind}", *meet, "restart.max=1", "--", "t.py", ranks=ranks)
    assert run.log(attempt=1) == f"sum {ranks}\n{kind.title().replace('Native', 'TCP')}Store\n"
    assert not list(Path("kv dir").iterdir())


def test_scripts_that_bring_their_own_port_store_or_rpc(launch):
    launch.write(
        "t.py",
        "import os, torch, torch.distributed as dist, torch.distributed.rpc as rpc\n"
        "rank, port = int(os.environ['RANK']), int(os.environ['MASTER_PORT'])\n"
        f"dist.init_process_group('gloo')\n{SUM}"
        "rpc.init_rpc(f'w{rank}', rank=rank, world_size=2)\n"
        "print('sum', rpc.rpc_sync(f'w{1 - rank}', sum, ([1, 1],))); rpc.shutdown(); dist.destroy_process_group()\n"
        f"dist.init_process_group('gloo', 'tcp://127.0.0.1:{free_port()}', rank=rank, world_size=2)\n{SUM}"
        f"dist.destroy_process_group()\nfor own in (port, {free_port()}):\n"
        "    store = dist.TCPStore('127.0.0.1', own, 2, rank == 0)\n"
        f"    dist.init_process_group('gloo', store=dist.PrefixStore('mine', store), rank=rank, world_size=2)\n    {SUM}"
        "    dist.destroy_process_group()\n"
        f"os.environ['MASTER_PORT'] = '{free_port()}'\ndist.init_process_group('gloo')\n{SUM}",
    )
    assert launch("--", "t.py", ranks=2).log(1) == "sum 2\n" * 6


@pytest.mark.parametrize("kind", ["tcp", "native", "file"])
@pytest.mark.quick_cases("tcp")
def test_a_group_can_be_made_again(launch, kind):
    """Rank 0 comes last, so the others look for its address before it has written the new one."""
    launch.write(
        "t.py",
        "import os, time, torch, torch.distributed as dist\nfor phase in range(3):\n"
        "    if os.environ['RANK'] == '0': time.sleep(0.5)\n"
        f"    dist.init_process_group('gloo')\n    {SUM}    dist.barrier(dist.new_group())\n"
        "    dist.destroy_process_group()",
    )
    assert launch(f"store={kind}", "--", "t.py", ranks=3).log(2) == "sum 3\n" * 3


@pytest.mark.slow
def test_so_can_the_next_program_of_a_shell_script(launch):
    launch.write(
        "t.py",
        f"import torch, torch.distributed as dist\ndist.init_process_group('gloo')\n{SUM}dist.destroy_process_group()",
    )
    launch.write("go.sh", f"#!/bin/sh -e\n{sys.executable} t.py\n{sys.executable} t.py")
    assert launch("--", "./go.sh", ranks=2).log(1) == "sum 2\n" * 2


def test_stores_that_cannot_work_are_refused(launch):
    assert "inside one process" in launch.refuses(
        "store=hash", "topology.processes_per_node=2", "--", "true"
    )
    assert "no effect" in launch.refuses("+recipe=jax_cpu", "store=file")
    with socket.create_server((LOCAL, 0)) as busy:
        endpoint = f"store.endpoint={LOCAL}:{busy.getsockname()[1]}"
        assert "is in use" in launch(endpoint, "--", "true", code=2).err
        assert (
            "is in use"
            in launch(endpoint, "topology.nodes=2", "timeouts.init=4", "--", "true", code=2).err
        )
