"""A new node's first step: reach whoever is at store.endpoint, or host it."""

import asyncio
import time
from collections.abc import Callable

from launcher.model.ledger import Address
from launcher.node.peers import handshake
from launcher.node.peers.channel import Channel
from launcher.node.peers.endpoint import Endpoint, Hosting
from launcher.store.base import StoreTimeout
from launcher.store.listen import PortInUse


class Stranger(Exception):
    """Something listens there that does not speak our protocol."""


async def reach(address: Address, secret: str, patience: float) -> Channel:
    """Raises ConnectionRefusedError, Stranger, Rejected, or another OSError if it is out of reach.

    A node that is dying may still accept a connection and then drop it, so that is tried again.
    """
    for pause in (0.02, 0.1, 0):
        channel = await handshake.dial(address, min(patience, 5))
        try:
            await asyncio.wait_for(handshake.introduce(channel, secret), patience)
            return channel
        except handshake.NotANode:
            channel.abort()
            await asyncio.sleep(pause)
        except BaseException as error:
            channel.abort()
            if isinstance(error, asyncio.TimeoutError):
                raise Unanswered from None
            raise
    raise Stranger


class Unanswered(OSError):
    """Something has accepted the connection, and says nothing."""


async def meet(endpoint: Endpoint, may_host: bool, say: Callable[[str], None]) -> Hosting | Channel:
    """Raises LaunchError if neither comes about within timeouts.init."""
    limits, began = endpoint.config.timeouts, time.monotonic()
    remind_at, is_abandoned = 2.0, False
    while True:
        if may_host and (hosting := await asyncio.to_thread(endpoint.try_hosting, is_abandoned)):
            return hosting
        waited, failures = time.monotonic() - began, list[Exception]()
        for address in await asyncio.to_thread(endpoint.locate):
            try:
                return await reach(
                    address, endpoint.secret, max(0.5, min(15, limits.init - waited))
                )
            except (OSError, Stranger) as failure:
                failures.append(failure)
        waited = time.monotonic() - began
        if any(isinstance(each, Stranger | Unanswered) for each in failures):
            if endpoint.is_blocked_by_a_stranger() and waited > 1:
                raise PortInUse(
                    f"the port of {endpoint.where} is in use on this machine, and not by a node of "
                    "this job. Choose another port in store.endpoint."
                )
        is_refused = all(isinstance(each, ConnectionRefusedError | Stranger) for each in failures)
        is_abandoned = bool(failures) and (is_refused or waited >= limits.heartbeat)
        if waited >= limits.init:
            raise endpoint.trouble or StoreTimeout(
                f"nobody answered at {endpoint.where} within timeouts.init ({limits.init:g} s). "
                "Check that the job was started on that node, and that no firewall is in the way."
            )
        if waited >= remind_at:
            remind_at = waited + 60
            why = "whose name does not resolve yet" if endpoint.trouble else "which has not arrived"
            say(f"waiting for the node that hosts {endpoint.where}, {why}")
        await asyncio.sleep(0.02 if waited < 2 else 0.25)
