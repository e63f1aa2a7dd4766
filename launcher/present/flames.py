"""Profiles as one web page, with no script: a flame graph of the slow ranks beside the rest."""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from html import escape
from pathlib import Path

from launcher.diagnosis import pytext, render
from launcher.model.live import Profile
from launcher.worker.ranges import named

Stack = tuple[str, ...]
Shares = dict[Stack, float]

_NARROWEST = 0.003
_WORTH_A_ROW = 0.02
_FRAME = re.compile(r"(\S+) \((.*):(\d+)\)")


def page(
    run: str, seconds: int, profiles: Sequence[Profile], slow: Collection[int], are_stragglers: bool
) -> str:
    sampled = [each for each in profiles if each.stacks]
    left = [each for each in sampled if each.rank in slow]
    right = [each for each in sampled if each.rank not in slow]
    ours, theirs = _shares(left), _shares(right)
    label = "Slow" if are_stragglers else "Waiting least (no straggler is known)"
    sides = [
        f"<section><h2>{title}: {named(each.rank for each in side)}</h2>"
        f"<p>On {escape(render.hosts(sorted({each.host for each in side})))}</p>"
        f'<div class="flames">{_boxes(shares, _cumulative(other), (), 1)}</div></section>'
        for title, side, shares, other in (
            (label, left, ours, theirs),
            ("The rest" if left else "Sampled", right, theirs, ours),
        )
        if side
    ]
    problems = (f"<p>Rank {p.rank}: {escape(p.problem)}</p>" for p in profiles if p.problem)
    template = string.Template(Path(__file__).with_name("flames.html").read_text())
    return template.substitute(
        title=escape(f"{run}, sampled for {seconds} s"),
        lines=_extra_lines(ours, theirs) if left and right else "",
        sides="".join(sides),
        problems="".join(problems),
    )


def _shares(profiles: Sequence[Profile]) -> Shares:
    """Of the average rank's time."""
    shares: Shares = defaultdict(float)
    for profile in profiles:
        total = sum(profile.stacks.values())
        for stack, count in profile.stacks.items():
            shares[tuple(stack.split("\n"))] += count / total / len(profiles)
    return shares


def _cumulative(shares: Shares) -> Shares:
    """With the time of all that each frame calls."""
    found: Shares = defaultdict(float)
    for stack, share in shares.items():
        for depth in range(len(stack)):
            found[stack[: depth + 1]] += share
    return found


def _is_the_users(frame: str) -> bool:
    parts = _FRAME.fullmatch(frame)
    return parts is not None and not pytext.is_library(parts[2])


def _short(frame: str) -> str:
    parts = _FRAME.fullmatch(frame)
    return f"{parts[1]} {Path(parts[2]).name}:{parts[3]}" if parts else frame


def _boxes(shares: Shares, other: Shares, above: Stack, whole: float) -> str:
    """The frames that `above` calls, each with its own below it. They get redder the more time
    they take on this side than on the `other`."""
    callees: dict[str, Shares] = defaultdict(dict)
    for stack, share in shares.items():
        if len(stack) > len(above):
            callees[stack[len(above)]][stack] = share
    boxes = []
    for frame, inside in sorted(callees.items()):
        path, share = (*above, frame), sum(inside.values())
        if share >= _NARROWEST:
            extra = min(1, 3 * max(0, share - other.get(path, 0))) if other else 0
            kind = "own" if _is_the_users(frame) else ""
            boxes.append(
                f'<div style="width:{share / whole:.2%}">'
                f'<span class="{kind}" style="--extra:{extra:.0%}" '
                f'title="{escape(frame)}: {share:.1%}">{escape(_short(frame))}</span>'
                f'<div class="flames">{_boxes(inside, other, path, share)}</div></div>'
            )
    return "".join(boxes)


def _by_line(shares: Shares) -> Counter[str]:
    """By the innermost line of the user's, in thousandths."""
    found: Counter[str] = Counter()
    for stack, share in shares.items():
        found[next(filter(_is_the_users, reversed(stack)), stack[-1])] += round(1000 * share)
    return found


def _extra_lines(ours: Shares, theirs: Shares) -> str:
    own, other = _by_line(ours), _by_line(theirs)
    rows = [
        f"<tr><td>{escape(line)}<td>{own[line] / 1000:.0%}<td>{other[line] / 1000:.0%}"
        for line, extra in (own - other).most_common(5)
        if extra >= 1000 * _WORTH_A_ROW
    ]
    head = "<tr><th>Where the left side spends more of its time<th>Left<th>Right"
    return f"<table>{head}{''.join(rows)}</table>" if rows else ""
