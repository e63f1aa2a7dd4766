"""What depends on torch's version. Also runs inside ranks."""

from __future__ import annotations

import re

STORE_TESTED = ("2.5", "2.6", "2.7", "2.8", "2.9", "2.10", "2.11", "2.12", "2.13", "2.14")
"""The releases whose TCPStore client `./dev matrix` runs against our server."""

RECORDER_VARIABLES = {
    "TORCH_FR_BUFFER_SIZE": "TORCH_NCCL_TRACE_BUFFER_SIZE",
    "TORCH_FR_DUMP_TEMP_FILE": "TORCH_NCCL_DEBUG_INFO_TEMP_FILE",
}
"""Each with its name before torch 2.8. Later releases warn of the old names."""


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def can_use_our_store(version: str) -> bool:
    return _release(version) in map(_release, STORE_TESTED)


def has_old_recorder(version: str) -> bool:
    return (0,) < _release(version) < (2, 8)


def insists_on_hosting(version: str) -> bool:
    return _release(version) < (2, 7)


def untested(version: str) -> str:
    return f"torch {version} has not been tested with our store, so rank 0 hosts torch's own"
