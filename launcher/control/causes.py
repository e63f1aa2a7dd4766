"""Verdicts about nodes."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from launcher.diagnosis import exits
from launcher.diagnosis.quiet import circumstance
from launcher.model.evidence import OUR_BUG, Cause, RankEvidence
from launcher.model.ledger import Peer
from launcher.model.messages import StopRequest
from launcher.model.plan import Layout
from launcher.worker.ranges import named

_CHECK_THE_MACHINE = "Check that machine and its network. No rank is known to be at fault."


@dataclass(frozen=True)
class Loss:
    """How a node dropped out."""

    how: str
    """Follows the node's name in a sentence."""
    kind: str = "node_lost"
    advice: str = _CHECK_THE_MACHINE


DISCONNECTED = Loss("was lost: its agent's connection closed")
LEFT = Loss("left the job: its `launch` was ended")


def silent(heartbeat: float) -> Loss:
    return Loss(f"was lost: silent for timeouts.heartbeat ({heartbeat:g} s)")


def crashed(error: str) -> Loss:
    return Loss(f"hit a bug in launch: {error}", "internal_error", OUR_BUG)


def lost(layout: Layout | None, nodes: Collection[str], hosts: Iterable[str], loss: Loss) -> Cause:
    """`nodes` are ids. `hosts` names them if they are not in the layout."""
    indices, ranks, names = [], list[int](), []
    if layout:
        for index, (node, own) in enumerate(layout.ranks_by_node()):
            if node.id in nodes:
                indices.append(index)
                ranks += own
                names.append(node.host)
    names = names or list(hosts)
    shown = ", ".join(names if len(names) <= 8 else [*names[:8], "..."])
    details = f"{shown}; {named(ranks)}" if ranks else shown
    who = (
        f"{named(indices, 'node')} ({details})"
        if indices and not (layout and layout.gang)
        else shown
    )
    how = loss.how.replace("was lost", "were lost") if len(names) > 1 else loss.how
    return Cause(loss.kind, tuple(ranks), f"{who} {how}", hosts=tuple(names), advice=loss.advice)


def after_takeover(layout: Layout | None, gone: Collection[Peer], loss: Loss) -> Cause:
    """For an attempt that a new coordinator finds unfinished."""
    if not gone:
        summary = "the nodes lost touch with each other for a while"
        return Cause("node_lost", (), summary, advice="Check the network between them.")
    return lost(layout, {peer.id for peer in gone}, [peer.host for peer in gone], loss)


def requested(request: StopRequest, evidence: Sequence[RankEvidence] = ()) -> Cause:
    advice = ""
    if request.kind == "timeout":
        advice = "Allow it more time, or have it resume from a checkpoint."
    cause = circumstance(request.kind, request.summary, advice, request.exit_code, evidence)
    return exits.explain_ending(cause, evidence)


def unfit(host: str, problem: str) -> Cause:
    return Cause("start_failed", (), problem, hosts=(host,), exit_code=2)
