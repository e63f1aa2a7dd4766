"""Runs inside ranks: the shapes that a compiled program takes, and those that it exchanges.

Processes can pass different shapes and get on well, as long as their collectives agree. So it is
the collectives that are compared, and the arguments that are shown.
"""

from __future__ import annotations

import re
import zlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

LOSS = "verdicts cannot tell which JAX process has passed other shapes"
_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|ragged-all-to-all|collective-\w+)"
    r"(-start)?\(|is_host_transfer=true"
)
_SHAPE = re.compile(r"\b[a-z]\w*\[[\d,]*\]")
_MOST_INPUTS, _MOST_EXCHANGED = 12, 2


def collectives(modules: Iterable[str]) -> list[str]:
    """From the text of a program's modules: each collective's line, up to its name."""
    return [
        text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
        for text in modules
        for found in _COLLECTIVE.finditer(text)
    ]


def exchanged(lines: list[str]) -> str:
    """Equal for programs whose `collectives` have the same shapes."""
    found = sorted(shape for line in lines for shape in _SHAPE.findall(line))
    if len(found) <= _MOST_EXCHANGED:
        return ", ".join(found)
    return f"{len(found)} arrays, checksum {zlib.crc32(' '.join(found).encode()):08x}"


def inputs(runner: Any, args: Sequence[Any]) -> list[str]:
    """The distinct global shapes of a program's arguments. A batch is mostly split between the
    devices and passed after the weights, so such arguments come first."""
    used = [each for index, each in enumerate(args) if index in runner.kept_var_idx]
    pairs = list(zip(used, runner.in_handler.in_shardings, strict=False))[::-1]
    pairs.sort(key=lambda pair: pair[1].is_fully_replicated)
    found = [
        f"{array.dtype}[{','.join(map(str, array.shape))}]"
        for array, _ in pairs
        if hasattr(array, "dtype") and hasattr(array, "shape")
    ]
    return list(dict.fromkeys(found))[:_MOST_INPUTS] or ["no arrays"]
