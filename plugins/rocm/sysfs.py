"""AMD's GPUs, as the kernel describes them. No device is opened."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

SYS = Path("/sys")
DEV = Path("/dev")


@dataclass(frozen=True)
class Gpu:
    uuid: str = ""
    """In capitals, and empty for a model that has none."""
    name: str = ""
    folder: Path | None = None
    """That of its PCI device."""

    def read(self, name: str) -> str:
        return _read(self.folder / name) if self.folder else ""

    def number(self, name: str) -> int | None:
        text = self.read(name)
        return int(text) if text.isdecimal() else None

    def cpus(self) -> tuple[int, ...]:
        """Those near it. The file reads like 0-7,64-71."""
        found: list[int] = []
        with contextlib.suppress(ValueError):
            for span in self.read("local_cpulist").split(","):
                first, _, last = span.partition("-")
                found += range(int(first), int(last or first) + 1)
        return tuple(found)


def has_a_driver() -> bool:
    return _nodes().is_dir()


def gpus() -> list[Gpu]:
    """In the runtime's order. As it does, this leaves out those that we may not use."""
    if not _may_use(DEV / "kfd") or not has_a_driver():
        return []
    found = []
    numbers = sorted(int(name) for name in os.listdir(_nodes()) if name.isdecimal())
    for node in (_nodes() / str(number) for number in numbers):
        properties = _properties(node)
        render_node = f"renderD{properties.get('drm_render_minor')}"
        is_a_gpu = properties.get("simd_count", 0) > 0  # CPUs are listed too
        if is_a_gpu and _may_use(DEV / "dri" / render_node):
            unique = properties.get("unique_id")
            uuid = f"GPU-{unique:016X}" if unique else ""
            folder = SYS / "class/drm" / render_node / "device"
            found.append(Gpu(uuid, _read(folder / "product_name") or _read(node / "name"), folder))
    return found


def _nodes() -> Path:
    return SYS / "class/kfd/kfd/topology/nodes"


def _may_use(device: Path) -> bool:
    return os.access(device, os.R_OK | os.W_OK)


def _properties(node: Path) -> dict[str, int]:
    """Empty for a GPU that our cgroup may not use, whose files cannot be read."""
    pairs = (line.partition(" ") for line in _read(node / "properties").splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdecimal()}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
