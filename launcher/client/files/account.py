"""Say what a fetch has brought, and what it has not."""

from collections.abc import Mapping

from launcher.client.files.pull import Outcome, Wish
from launcher.client.state import NodeFacts, troubles
from launcher.diagnosis.render import hosts, size
from launcher.files import merge
from launcher.files.names import SET_ASIDE, amount, shown
from launcher.model.files import Version


def lines(outcome: Outcome, wish: Wish, run: str) -> list[str]:
    """`run` is the run directory, as the user would type it."""
    found = []
    if fetched := _files(outcome.fetched):
        found.append(f"fetched {amount(fetched)} into {run}: {_tops(outcome.fetched)}")
        found += _surprises(outcome, run)
    where = "; ".join(f"{name}:{folder}" for name, folder in list(outcome.places.items())[:4])
    if left := _files(outcome.left):
        if outcome.room is not None:
            why = f"only {size(outcome.room)} are free here. Make room, or name the ones you need"
            how = f"{why}: `launch pull {run} PATTERN`"
        elif wish.limit is not None:
            why = f"that is more than backend.max_fetch ({size(wish.limit)})"
            how = f"{why}. `launch pull {run}` fetches them, or only those that you name after it"
        else:
            how = f"`launch pull {run}` fetches them too"
        found.append(f"{amount(left)} stay in {where} ({_tops(outcome.left)}): {how}")
    if failed := _files(outcome.failed):
        found.append(
            f"{amount(failed)} could not be fetched ({outcome.trouble}). They stay in {where}, "
            f"and `launch pull {run}` goes on from here"
        )
    if gone := _files(outcome.gone):
        found.append(
            f"no node that answers has {amount(gone)} of the job's ({_tops(outcome.gone)}). If "
            "backend.folder is on a volume, they are there"
        )
    for place, names in outcome.unreadable.items():
        found.append(
            f"there is no permission to read {hosts(list(map(shown, names)))} in {place}. "
            f"Give it there, and then `launch pull {run}` fetches the rest"
        )
    if outcome.moved_aside:
        found.append(
            f"the job has gone on without {hosts(outcome.moved_aside)}, which an earlier pull "
            f"fetched. That is now in {SET_ASIDE}/"
        )
    if outcome.unreached and not outcome.is_final:
        unreached = [NodeFacts(each.route.name, None, each.trouble) for each in outcome.unreached]
        found.append(
            f"files of the job's may be missing, for want of {troubles(unreached)} "
            f"`launch pull {run}` tries again"
        )
    elif outcome.is_final and outcome.lacks_a_disk:
        found.append("a node's disk is gone, and with it any files that only that node had")
    return found


def _surprises(outcome: Outcome, run: str) -> list[str]:
    found, choice = [], outcome.choice
    if groups := [g for g in merge.rivals(choice.round.versions) if _is_among(g, outcome.fetched)]:
        names = hosts([shown(group[0].name) for group in groups])
        found.append(
            f"nodes wrote different contents as {names}. All are kept: the others' names end in "
            ".from-HOST"
        )
    for target, path in outcome.displaced[:5]:
        found.append(f"{run}/{target} is taken by something of yours, so the job's is {path}")
    if choice.went_back and (choice.lacks_a_disk or choice.left_out):
        why = "a node is gone" if choice.lacks_a_disk else "a save was cut short"
        found.append(f"{why}, so these are the job's files as they were last copied")
    aside = [t for t in outcome.fetched if t.startswith(f"{SET_ASIDE}/")]
    if aside:
        names = hosts([target.split("/", 3)[-1] for target in aside])
        found.append(
            f"what was unfinished, or newer than a restored set, is in {SET_ASIDE}/: {names}"
        )
    return found


def _is_among(group: list[Version], fetched: Mapping[str, Version]) -> bool:
    return any(each in group for each in fetched.values() if each.name == group[0].name)


def _files(targets: Mapping[str, Version]) -> list[Version]:
    return [version for version in targets.values() if version.kind != "folder"]


def _tops(targets: Mapping[str, Version]) -> str:
    tops = {"".join(t.partition("/")[:2]) for t, each in targets.items() if each.kind != "folder"}
    return hosts(sorted(tops))
