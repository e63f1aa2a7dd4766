"""Open the socket that a store is served on."""

import errno
import socket

from launcher.model.values import join_endpoint
from launcher.store.base import StoreError


class PortInUse(StoreError):
    pass


def resolve(host: str) -> list[tuple[socket.AddressFamily, str]]:
    """IPv4 first."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise StoreError(
            f"the host name {host} does not resolve. Check its spelling, or give an IP address."
        ) from None
    return sorted({(family, str(address[0])) for family, _, _, _, address in found})


def listen(host: str | None, port: int) -> socket.socket:
    """On the address of `host`, or on every interface if it is None."""
    dual = host is None and socket.has_dualstack_ipv6()
    anywhere = (socket.AF_INET6 if dual else socket.AF_INET, "")
    family, address = anywhere if host is None else resolve(host)[0]
    try:
        return socket.create_server(
            (address, port), family=family, backlog=65535, dualstack_ipv6=dual
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortInUse(
                f"port {port} is in use on this machine. Choose another, or end what holds it."
            ) from None
        where = join_endpoint(host or "*", port)
        raise StoreError(f"cannot listen on {where}: {error.strerror}. Choose another.") from None
