"""Notice ranks that run without our observer, so that their silence is not taken for health."""

import os
from collections import defaultdict
from collections.abc import Sequence

import psutil

from launcher import command
from launcher.node.ranks.rank import Rank
from launcher.planning import boot, cautions
from launcher.worker.debug import swallow
from launcher.worker.ranges import named

_FIRST_LOOK = 1
_LONGEST_PAUSE = 30
_NO_PYTHON_AFTER = 10


class Unobserved:
    """Each method returns the lines for the console. A rank is named at most once."""

    def __init__(self, ranks: Sequence[Rank], hang: float | None) -> None:
        self.unreported, self.hang = list(ranks), hang
        self.clock, self.look_at = 0.0, float(_FIRST_LOOK)
        self.suspects: set[psutil.Process] = set()

    def tick(self, seconds: float) -> list[str]:
        self.clock += seconds
        if self.clock < self.look_at:
            return []
        self.look_at = self.clock + min(self.clock / 4, _LONGEST_PAUSE)
        earlier, self.suspects = self.suspects, set()
        reasons = {}
        for rank in self.unreported:
            if rank.running and not (rank.link and rank.link.open):
                for python, reason in _deaf_pythons(rank):
                    self.suspects.add(python)
                    if python in earlier:  # and so not a helper that a wrapper runs in passing
                        reasons[rank] = reason
                if self.hang and not rank.link and self.clock >= _NO_PYTHON_AFTER:
                    reasons.setdefault(
                        rank, "no Python with our start-up hook has run there so far"
                    )
        return self._report(reasons)

    def at_end(self) -> list[str]:
        if not self.hang:
            return []
        never = [rank for rank in self.unreported if rank.exit_code == 0 and not rank.link]
        return self._report(dict.fromkeys(never, "no Python with our start-up hook ran there"))

    def _report(self, reasons: dict[Rank, str]) -> list[str]:
        ranks: dict[str, list[int]] = defaultdict(list)
        for rank, reason in reasons.items():
            self.unreported.remove(rank)
            ranks[reason].append(rank.plan.rank)
        return [
            cautions.not_observed(f"{named(group)} {'are' if len(group) > 1 else 'is'}", reason)
            for reason, group in ranks.items()
        ]


def _deaf_pythons(rank: Rank) -> list[tuple[psutil.Process, str]]:
    """The rank's Python processes that were started in a way that skips our hook, and how."""
    found = []
    with swallow(psutil.Error):
        for process in (
            [rank.process, *rank.process.children(recursive=True)] if rank.process else ()
        ):
            if command.is_python(process.exe()) and (reason := _why_deaf(process)):
                found.append((process, reason))
    return found


def _why_deaf(process: psutil.Process) -> str | None:
    environ, words = process.environ(), process.cmdline()
    python = command.as_python(words, words[0]) if words else None
    if python and python.deaf_flag:
        return f"{python.deaf_flag} makes Python skip our start-up hook"
    if "LAUNCH_AGENT" not in environ:
        return "a wrapper has cleared the environment. Have it pass on PYTHONPATH and LAUNCH_*."
    if boot.path_entry() not in environ.get("PYTHONPATH", "").split(os.pathsep):
        return (
            "a wrapper has replaced PYTHONPATH. Have it add to that variable, or install launch "
            "in the ranks' Python."
        )
    return None
