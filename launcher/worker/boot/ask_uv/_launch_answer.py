"""Print how `uv run` has started this Python, and exit before the program. See planning/uv.py.

Python imports this as it starts, because PYTHONWARNINGS names the class below. Unlike a
`sitecustomize`, it cannot be hidden by one of the user's.
"""

import os
import sys


class Never(Warning):
    pass


def _read(name: str) -> "list[str]":
    with open("/proc/self/" + name, "rb") as file:
        return os.fsdecode(file.read()).split("\0")[:-1]


def _answer() -> None:
    import json
    import resource

    answer = {
        "words": _read("cmdline")[:-1],
        # Not os.environ, which Python and the environment's .pth files may have changed by now.
        "env": dict(entry.partition("=")[::2] for entry in _read("environ")),
        "cwd": os.getcwd(),
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "python": sys.executable,
    }
    print("\n" + json.dumps(answer), flush=True)


# uv also starts Pythons that build packages. Those go on as if we were not here.
if sys.argv[-1] == "--launch-asks-uv":
    try:
        _answer()
    finally:
        os._exit(0)  # going on would run the script in a process that is no rank
