"""Simulated ranks meet through a store: connect, publish a key, wait for all, read a peer's."""

import socket
import statistics
import struct
import sys
import time

from measure import LAUNCH, Row, in_turns, running

from launcher.node.process import raise_descriptor_limit
from launcher.store.protocol import MAGIC, Query, encode

# On IPv4, so that its look-up of each client's name is answered from /etc/hosts.
LIBUV = """
import socket, time, torch.distributed as dist
sock = socket.create_server(("127.0.0.1", 0), backlog=4096)
port = sock.getsockname()[1]
store = dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=sock.detach())
print("port", port, flush=True)
time.sleep(600)
"""


def meet(port: int, count: int) -> float:
    name, clients = b"/%d" % time.time_ns(), []

    def everyone(ask, reply_size: int) -> None:
        for number, client in enumerate(clients):
            client.sendall(ask(number))
        for client in clients:
            assert len(client.recv(reply_size, socket.MSG_WAITALL)) == reply_size

    start = time.perf_counter()
    for _ in range(count):
        clients.append(socket.socket())
        clients[-1].connect(("127.0.0.1", port))
    everyone(lambda n: encode(Query.VALIDATE, MAGIC) + encode(Query.PING, n), 4)
    everyone(
        lambda n: encode(Query.SET, name + b"/%d" % n, bytes(128)) + encode(Query.ADD, name, 1), 8
    )
    everyone(lambda n: encode(Query.BARRIER, name + b"/all", count), 1)
    everyone(lambda n: encode(Query.WAIT, [name + b"/%d" % ((n + 1) % count)]), 1)
    everyone(lambda n: encode(Query.GET, name + b"/%d" % ((n + 1) % count)), 136)
    elapsed = time.perf_counter() - start
    for client in clients:
        # With a reset, or the ports stay taken and each round connects more slowly than the last.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()
    time.sleep(0.1)  # for the server to see them go
    return elapsed


def store() -> list[Row]:
    raise_descriptor_limit()
    ours = running(
        *LAUNCH, "--", "sh", "-c", "echo port $MASTER_PORT; exec sleep 600", until="port"
    )
    with (
        ours as (_, our_line),
        running(sys.executable, "-c", LIBUV, until="port") as (_, their_line),
    ):
        port, libuv = int(our_line.split()[-1]), int(their_line.split()[-1])
        rounds = in_turns(
            lambda: meet(port, 200), lambda: meet(port, 2048), lambda: meet(libuv, 2048), rounds=81
        )
    small, large, theirs = map(statistics.median, zip(*rounds, strict=True))
    # Within each round, because the machine's speed drifts by more than the difference.
    ratio = statistics.median(peer / own for _, own, peer in rounds)
    return [
        Row(
            "2,048 clients meet through the store",
            f"{large:.3f} s",
            f"torch's libuv server {theirs:.3f} s",
            f"{ratio:.2f}x as fast",
        ),
        Row(
            "The same, 2,048 clients against 200",
            f"{large:.3f} s",
            f"200 clients {small:.3f} s",
            f"{large / small:.1f}x the time",
        ),
    ]
