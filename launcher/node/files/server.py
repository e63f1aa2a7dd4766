"""Serve a `Holder` to other nodes, in threads that yield to the job."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable

from launcher.files.stream import Stream
from launcher.node.files.holder import Holder


def in_the_background(work: Callable[[], object], name: str) -> threading.Thread:
    """Threads that it starts inherit its low priority."""

    def run() -> None:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 10)
        work()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def serve(listener: socket.socket, holder: Holder) -> None:
    def accept() -> None:
        while True:
            try:
                sock, _ = listener.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                threading.Thread(target=holder.serve, args=[Stream.on(sock)], daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                threading.Event().wait(1)

    in_the_background(accept, "files")
