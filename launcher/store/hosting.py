"""A store server in a thread of the caller's process."""

import contextlib
import socket
import threading

from launcher.store.listen import listen

_lock = threading.RLock()
_shared: dict[int, "Server"] = {}


class Server:
    def __init__(self, listener: socket.socket) -> None:
        import asyncio

        from launcher.store.server import StoreServer

        self.port: int = listener.getsockname()[1]
        self.tenants = 0
        self._ours, theirs = socket.socketpair()

        async def run() -> None:
            theirs.setblocking(False)
            with theirs, contextlib.closing(StoreServer(listener)):
                await asyncio.get_running_loop().sock_recv(theirs, 1)

        self._thread = threading.Thread(target=lambda: asyncio.run(run()), daemon=True)
        self._thread.start()

    def leave(self) -> None:
        """The last tenant stops it."""
        with _lock:
            self.tenants -= 1
            if not self.tenants:
                if _shared.get(self.port) is self:
                    del _shared[self.port]
                self._ours.close()
                self._thread.join()


def serve(host: str, port: int, is_shared: bool) -> Server:
    with _lock:
        server = (_shared.get(port) if is_shared else None) or Server(listen(host, port))
        server.tenants += 1
        if is_shared:
            _shared[server.port] = server
        return server
