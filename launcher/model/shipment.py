"""The code that a job sends to nodes which share no disk with the client."""

from launcher.model.light import dataclass


@dataclass(frozen=True)
class Shipment:
    """The code that goes to the nodes, and how the job looked on the client."""

    python: str
    command: tuple[str, ...]
    roots: tuple[str, ...] = ()
    scripts: tuple[str, ...] = ()
    files: int = 0
    size: int = 0

    def __str__(self) -> str:
        if not self.roots:
            return "no code is sent"
        return f"sends {self.files} files, {self.size / 1e6:.1f} MB, from {', '.join(self.roots)}"
