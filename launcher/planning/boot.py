"""How a rank's Python finds our start-up hook."""

import functools
import os
from pathlib import Path

BOOT = str(Path(__file__).parent.parent / "worker" / "boot")


@functools.cache
def path_entry() -> str:
    """The hook's folder, under a name that PYTHONPATH can hold, for as long as we live."""
    if os.pathsep not in BOOT:
        return BOOT
    return f"/proc/{os.getpid()}/fd/{os.open(BOOT, os.O_RDONLY | os.O_DIRECTORY)}"


def variables(python_path: str) -> dict[str, str]:
    """`LAUNCH_BOOT` lets our .pth file find the hook if a wrapper script replaces PYTHONPATH."""
    others = [entry for entry in python_path.split(os.pathsep) if entry != path_entry()]
    entries = [path_entry()] if others == [""] else [path_entry(), *others]
    return {"PYTHONPATH": os.pathsep.join(entries), "LAUNCH_BOOT": path_entry()}
