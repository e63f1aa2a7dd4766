"""Run as a script by the ranks' Python: print where it lives, and the versions that it has."""

from __future__ import annotations

import os
import sys


def main(names: list[str]) -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    import glob
    import json
    import site

    folders = [*sys.path, site.getusersitepackages()]
    # If none of these changes, neither does the answer.
    watched = [sys.executable, os.path.join(sys.prefix, "pyvenv.cfg"), *folders]
    for folder in folders:
        watched += glob.glob(os.path.join(glob.escape(folder), "*.pth"))
    versions = {name: _version(name, watched) for name in names}
    print("\n" + json.dumps({"prefix": sys.prefix, "versions": versions, "watched": watched}))


def _version(name: str, watched: list[str]) -> str | None:
    """Of the copy that `import` would find, which is not imported."""
    import importlib.metadata
    import importlib.util
    import re

    spec = importlib.util.find_spec(name)
    if spec is not None and spec.origin:
        # A build from source has this file, and may have no metadata or another copy's.
        path = os.path.join(os.path.dirname(spec.origin), "version.py")
        watched += [spec.origin, path]
        if os.path.exists(path):
            with open(path, errors="replace") as file:
                if match := re.search(r"""^__version__ = ['"](.+)['"]""", file.read(), re.M):
                    return match[1]
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


if __name__ == "__main__":
    main(sys.argv[1:])
