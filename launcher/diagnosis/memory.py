"""What to say of a rank or a worker that the kernel has killed for memory."""

from launcher.diagnosis import render
from launcher.model.evidence import Exhaustion

_TOO_LARGE = "Ask for more memory, or lower the batch size or the number of data workers."
_LEAKS = "Look for a list or a cache that gains something in every step. Or ask for more memory."
_NOTABLE_GROWTH = 1 / 3600
"""Of its size, in a second."""


def explain(who: str, found: Exhaustion) -> tuple[str, str]:
    """The summary and the advice."""
    whose, had = who, "It had"
    if found.is_of_a_worker:
        whose, had = f"a worker of {who}", "The rank's workers had"
    summary = f"{whose} ran out of memory, and the kernel killed it"
    if not found.size:
        return summary, _TOO_LARGE
    summary += f". {had} {render.size(found.size)} when last seen"
    if found.growth < _NOTABLE_GROWTH * found.size:
        return summary, _TOO_LARGE
    return f"{summary}, and had been growing by {render.growth(found.growth)}", _LEAKS
