"""What depends on torch's version. Also runs inside ranks."""

from __future__ import annotations

import re

_TESTED = (2, 5), (2, 16)
"""The first and the last of the releases that `./dev matrix` runs against our store."""

RECORDER_VARIABLES = {
    "TORCH_FR_BUFFER_SIZE": "TORCH_NCCL_TRACE_BUFFER_SIZE",
    "TORCH_FR_DUMP_TEMP_FILE": "TORCH_NCCL_DEBUG_INFO_TEMP_FILE",
}
"""Each with its name before torch 2.8. Later releases warn of the old names."""


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def is_tested(version: str) -> bool:
    return _TESTED[0] <= _release(version) <= _TESTED[1]


def has_nccl2(version: str) -> bool:
    """Whether that is what the name `nccl` stands for, by default."""
    return _release(version) >= (2, 15)


def has_old_recorder(version: str) -> bool:
    return (0,) < _release(version) < (2, 8)


def insists_on_hosting(version: str) -> bool:
    return _release(version) < (2, 7)


def untested(version: str, is_observed: bool) -> str:
    text = f"launch has not been tested with torch {version}"
    if is_observed:
        return f"{text}. The ranks try it against our store, and say if anything does not work"
    return f"{text}. If the ranks cannot meet, set store=native"
