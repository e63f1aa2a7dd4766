"""Pack `launch` and what its agent imports, for a node that has only Python.

`lib` has our own package, which ranks may import too. `deps` and `bin` are for the agent alone.
"""

import functools
import importlib.metadata
import importlib.util
import io
import os
import shutil
import sysconfig
import tarfile
from pathlib import Path

from launcher.shipping import bootstrap
from launcher.worker.debug import swallow

PACKAGE = Path(__file__).parent.parent
_MODULES = (
    "cloudpickle", "exceptiongroup", "inotify_simple", "pluggy", "portpicker", "psutil", "pynvml",
    "taskgroup", "typing_extensions",
)  # fmt: skip
"""All are pure Python, except psutil, which suits every Python on one kind of CPU."""


def shipped_copy() -> Path | None:
    """The folder that we have been unpacked in, if that is how we came here."""
    folder = PACKAGE.parent.parent
    return folder if PACKAGE.parent.name == "lib" and (folder / "machine").exists() else None


def py_spy() -> str | None:
    folders = [sysconfig.get_path("scripts"), str((shipped_copy() or PACKAGE) / "bin")]
    return shutil.which("py-spy", path=os.pathsep.join(folders)) or shutil.which("py-spy")


@functools.cache
def digest() -> str:
    return bootstrap.digest(str(PACKAGE))


@functools.cache
def archive(with_py_spy: bool = True) -> bytes:
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    kind = "agent" if with_py_spy else "keeper"
    cache = Path(folder, "launch", f"{kind}-{digest()}-{os.uname().machine}.tar.gz")
    with swallow(OSError):
        return cache.read_bytes()
    packed = _pack(with_py_spy)
    with swallow(OSError):
        cache.parent.mkdir(parents=True, exist_ok=True)
        partial = cache.with_suffix(f".{os.urandom(4).hex()}")
        partial.write_bytes(packed)
        partial.replace(cache)
    return packed


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def _pack(with_py_spy: bool) -> bytes:
    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        is_waste = os.path.basename(member.name) in ("__pycache__", "tests", "build")
        return None if is_waste else anonymous(member)

    buffer, installed = io.BytesIO(), importlib.metadata.distribution("rank-launcher")
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=4, dereference=True) as tar:

        def write(name: str, text: str) -> None:
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            tar.addfile(member, io.BytesIO(text.encode()))

        write("machine", os.uname().machine)
        tar.add(PACKAGE, "lib/launcher", filter=wanted)
        about = f"lib/rank_launcher-{installed.version}.dist-info"
        write(f"{about}/METADATA", f"Name: rank-launcher\nVersion: {installed.version}\n")
        write(f"{about}/entry_points.txt", installed.read_text("entry_points.txt") or "")
        for spec in filter(None, map(importlib.util.find_spec, _MODULES)):
            path = Path(spec.origin or "")
            path = path.parent if spec.submodule_search_locations else path
            tar.add(path, f"deps/{path.name}", filter=wanted)
        if with_py_spy and (program := py_spy()):
            tar.add(program, "bin/py-spy", filter=anonymous)
    return buffer.getvalue()
