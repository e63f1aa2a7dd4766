"""This machine's addresses."""

import os
import socket

import psutil

from launcher.model.values import is_loopback
from launcher.store.base import StoreError
from launcher.store.listen import listen, resolve


def interfaces() -> dict[str, str]:
    """Interface names by address."""
    return {
        entry.address.partition("%")[0]: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }


def loopback_is_down() -> bool:
    """As it is in a new network namespace."""
    try:
        return "up" not in psutil.net_if_stats()["lo"].flags.split(",")
    except (OSError, KeyError):
        return False


def reachable_addresses() -> list[str]:
    """Where another node might find us, the address of our host name first."""
    own = [a for a in interfaces() if not is_loopback(a) and not a.startswith("fe80")]
    try:
        named = [address for _, address in resolve(socket.gethostname()) if address in own]
    except StoreError:
        named = []
    return [*dict.fromkeys([*named, *own]), "127.0.0.1"]


def offer_to_meet() -> tuple[tuple[str, ...], int]:
    """This machine's addresses, first the one by which ssh has reached it, and a free port."""
    reached_by = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    found = [each for each in reached_by if each in interfaces() and not is_loopback(each)]
    found += reachable_addresses()[:-1] or ["127.0.0.1"]
    with listen(None, 0) as listener:
        return tuple(dict.fromkeys(found)), listener.getsockname()[1]


def is_this_machine(host: str) -> bool:
    """Raises StoreError if the name is not ours and does not resolve."""
    if host in (socket.gethostname(), socket.gethostname().partition(".")[0]):
        return True
    return any(is_loopback(address) or address in interfaces() for _, address in resolve(host))
