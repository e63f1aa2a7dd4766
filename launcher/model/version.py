"""Which release of launch this is."""

import functools
import importlib.metadata


@functools.cache
def release() -> str:
    try:
        return importlib.metadata.version("rank-launcher")
    except importlib.metadata.PackageNotFoundError:  # copied to a node, and not installed there
        return "unknown"
