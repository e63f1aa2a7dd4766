"""Two nodes check that they run the same version of launch, and prove the job's secret.

`Knock` and `Refused` are the same in every release, so that any two can say that they differ.
"""

import asyncio
import hmac
import secrets
from dataclasses import dataclass
from typing import TypeVar

from launcher.errors import LaunchError
from launcher.model.ledger import Address
from launcher.model.messages import Refused
from launcher.model.protocol import PROTOCOL
from launcher.model.records import Codec, Garbled
from launcher.model.version import release
from launcher.node.peers.channel import MESSAGE_LIMIT, Channel

_WRONG_SECRET = (
    "this node's secret is not the job's. Give every node the same LAUNCH_SECRET; under a "
    "scheduler, a run directory that all nodes see does as well."
)


@dataclass(frozen=True)
class Knock:
    protocol: int
    nonce: str = ""
    version: str = "an earlier version"


@dataclass(frozen=True)
class Challenge:
    nonce: str


@dataclass(frozen=True)
class Proof:
    proof: str


_Greeting = Knock | Challenge | Proof | Refused
_CODEC: Codec[_Greeting] = Codec(_Greeting)
_G = TypeVar("_G", Knock, Challenge, Proof)


class Rejected(LaunchError):
    """The other end is a node, and one of us will not have the other."""


class NotANode(Exception):
    """The other end has hung up, or does not speak our protocol."""


def version() -> str:
    return f"{release()} (protocol {PROTOCOL})"


async def dial(address: Address, patience: float) -> Channel:
    """Raises ConnectionRefusedError if nobody listens there, and another OSError if it is out of
    reach."""
    try:
        # A name may still lead to a pod that is gone, beside the one that has replaced it.
        opening = asyncio.open_connection(address.host, address.port, happy_eyeballs_delay=0.25)
        return Channel(*await asyncio.wait_for(opening, patience))
    except (UnicodeError, OverflowError, ValueError, asyncio.TimeoutError) as error:
        raise OSError(f"cannot reach {address.host}: {error!r}") from None


async def introduce(channel: Channel, secret: str) -> None:
    """The half of the node that has dialled."""
    nonce = secrets.token_hex(16)
    channel.write(_CODEC.encode(Knock(PROTOCOL, nonce, version())))
    challenge = await _expect(channel, Challenge)
    channel.write(_CODEC.encode(Proof(_proof(secret, "caller", challenge.nonce))))
    if not _matches(await _expect(channel, Proof), _proof(secret, "listener", nonce)):
        raise Rejected(_WRONG_SECRET)
    channel.limit = MESSAGE_LIMIT


async def examine(channel: Channel, secret: str) -> None:
    """The half of the node that has accepted."""
    knock, nonce = await _expect(channel, Knock), secrets.token_hex(16)
    if knock.version != version():
        raise _refusal(
            channel,
            f"this node has another version of launch: {knock.version[:50]}, where the job has "
            f"{version()}. Install the same on all.",
        )
    channel.write(_CODEC.encode(Challenge(nonce)))
    if not _matches(await _expect(channel, Proof), _proof(secret, "caller", nonce)):
        raise _refusal(channel, _WRONG_SECRET)
    channel.write(_CODEC.encode(Proof(_proof(secret, "listener", knock.nonce))))
    channel.limit = MESSAGE_LIMIT


def _refusal(channel: Channel, message: str) -> Rejected:
    channel.write(_CODEC.encode(Refused(message)))
    return Rejected(message)


async def _expect(channel: Channel, kind: type[_G]) -> _G:
    try:
        message = await channel.receive(_CODEC)
    except Garbled:
        raise NotANode from None
    if isinstance(message, Refused) and kind is not Knock:
        raise Rejected(message.message)
    if not isinstance(message, kind):
        raise NotANode
    return message


def _proof(secret: str, role: str, nonce: str) -> str:
    return hmac.new(ascii(secret).encode(), f"{role} {nonce!a}".encode(), "sha256").hexdigest()


def _matches(given: Proof, expected: str) -> bool:
    return hmac.compare_digest(ascii(given.proof), ascii(expected))
