"""Remove the folders that a run has on nodes with a disk of their own."""

from launcher.client.contact import Contact, Phase
from launcher.client.files.tally import Tally
from launcher.client.memory import NodeMemory, key_of
from launcher.client.routed import MOST_LOGINS_AT_ONCE
from launcher.client.run import PAUSE, Run
from launcher.client.waiting import waiting_for
from launcher.model import protocol as p
from launcher.transport.link import HungUp

_TO_REMOVE_ONE = 600


def discard_folders(
    run: Run, decided: set[str], unreachable: dict[str, str]
) -> tuple[list[str], list[str]]:
    """For a run that has ended. A node removes its own only if all that it has is here too.

    `decided` has the folders that a later start has used too, which only that start may judge.
    Those of this start are added, and so are hosts that are `unreachable`.

    Returns a line for each folder that stays for good, and one for each that could not be asked.
    """
    if not run.routed:
        return [], []
    kept, unreached, nodes, files = [], [], [], Tally.of(run.directory)
    for route in run.routed.submission.routes():
        known = run.memory.nodes.get(key_of(route), NodeMemory())
        if route.starts_itself:
            continue  # its files end with it, or are on a volume of the user's
        if key_of(route) in decided or route.run_dir in decided:
            continue
        decided.add(key_of(route))
        if route.name in unreachable:
            unreached.append(f"cannot reach {route.name}: {unreachable[route.name]}")
        elif known.is_collected or run.memory.is_complete:
            nodes.append(Contact(route, NodeMemory()))
        else:
            decided.add(route.run_dir)  # an earlier start may know its host by another name
            kept.append(f"{route.name} keeps {route.run_dir}: its logs were never fetched")
    with waiting_for("the hosts to remove their folders", run.say):
        while waiting := [n for n in nodes if not n.memory.is_collected and not _is_lost(run, n)]:
            for node in waiting[:MOST_LOGINS_AT_ONCE]:
                _step(run, node, files.has_all_of(node.route, run.start.number))
            run.carriers.wait([node.link for node in waiting if node.link], PAUSE)
    for node in nodes:
        node.close()
        if not node.memory.is_collected:
            unreachable[node.route.name] = node.trouble
            unreached.append(f"cannot reach {node.route.name}: {node.trouble}")
        elif node.memory.problem:
            kept.append(f"{node.route.name} keeps {node.route.run_dir}: {node.memory.problem}")
    return kept, unreached


def _is_lost(run: Run, node: Contact) -> bool:
    return node.link is None and node.is_out_of_reach(run.clock())


def _step(run: Run, node: Contact, with_files: bool) -> None:
    assert run.routed
    now, submission = run.clock(), run.routed.submission
    if not node.link and now >= node.retry_at:
        node.connect(run.carriers, now)
    if node.link:
        for message in node.link.receive():
            match message:
                case p.Listening():
                    node.phase = Phase.STAGING
                    node.send(p.Attach(node.route.run_dir, run.start.number))
                    node.send(p.Discard(with_files))
                case p.Vacant() if node.phase is Phase.OPENING:  # there is no such folder
                    return node.dismiss("")
                case p.Discarded():
                    return node.dismiss(message.problem)
                case HungUp():
                    trouble = submission.explain(node.route, message.complaint) or "it hung up"
                    return node.failed(
                        trouble, now, submission.is_lasting(node.route, message.complaint)
                    )
    if node.has_gone_silent(now) or (node.link and now - node.heard_at > _TO_REMOVE_ONE):
        node.failed("it has stopped answering", now, is_lasting=True)
