"""Sets of ranks as short text: "0-2, 4-63", or "0-56:8" for every eighth."""

from __future__ import annotations

from collections.abc import Iterable


def compress(ranks: Iterable[int], strides: bool = False) -> str:
    ordered, parts, start = sorted(set(ranks)), [], 0
    while start < len(ordered):
        end = start
        step = ordered[start + 1] - ordered[start] if strides and start + 1 < len(ordered) else 1
        while end + 1 < len(ordered) and ordered[end + 1] - ordered[end] == step:
            end += 1
        if step > 1 and end - start < 3:
            end = start
        span = f"{ordered[start]}-{ordered[end]}{f':{step}' if step > 1 else ''}"
        parts.append(span if end > start else str(ordered[start]))
        start = end + 1
    return ", ".join(parts)


def expand(text: str) -> list[int]:
    ranks: list[int] = []
    for part in filter(str.strip, text.split(",")):
        span, _, step = part.partition(":")
        first, _, last = span.partition("-")
        ranks += range(int(first), int(last or first) + 1, int(step or 1))
    return ranks


def named(ranks: Iterable[int], noun: str = "rank") -> str:
    unique = set(ranks)
    return f"{noun}{'' if len(unique) == 1 else 's'} {compress(unique)}"
