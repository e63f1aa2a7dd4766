"""Tell the culprits from their victims."""

import dataclasses
import signal
from collections import defaultdict
from collections.abc import Iterable, Sequence

from launcher.diagnosis import describe, waits
from launcher.errors import NO_MORE_PROCESSES
from launcher.model.evidence import Cause, Error, Frame, Location, RankEvidence
from launcher.model.report import signal_name
from launcher.worker.ranges import named

_ADVICE = {
    "exception": "Fix this error first: it came before any that other ranks show.",
    "start_failed": "Check job.command, job.python and job.cwd on that node.",
    "exit": "Read the end of that rank's stderr.log for why it chose to exit.",
    "signal": "A crash in native code: check the libraries called from that line.",
    "out_of_memory": "Ask for more memory, or lower the batch size or the DataLoader's workers.",
    "early_exit": "Every rank must make the same collective calls. Check for uneven data "
    "(drop_last=True, or DDP's join()) and for an exit that only some ranks take.",
    "hang": "Look at what that line waits for. If it is only slow, raise the timeout.",
    "mismatch": "Every rank must make the same calls, in the same order, with the same shapes. "
    "Look for a branch on the rank or on the data.",
}
_FROM_OUTSIDE = "Something sent it that signal: a user, a scheduler, or the kernel (see dmesg)."
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


def has_failed(rank: RankEvidence) -> bool:
    return bool(rank.start_error or rank.error or rank.exit_code)


def diagnose(evidence: Iterable[RankEvidence]) -> Cause | None:
    """Why the job failed or is stuck, or None if nothing is wrong. Order does not matter."""
    return _Case(evidence).decide()


def frozen(evidence: Iterable[RankEvidence], summary: str) -> Cause:
    """For a job in which nobody is known to wait for anybody."""
    case = _Case(evidence)
    running = [rank for rank in case.ranks if rank.exit_code is None]
    advice = "Look at the stacks below. If the job is only quiet, raise timeouts.silence."
    return case.cause("hang", running or case.ranks, summary, advice=advice)


def circumstance(
    kind: str, summary: str, advice: str, exit_code: int, evidence: Iterable[RankEvidence] = ()
) -> Cause:
    """For an ending that no rank brought about."""
    stacks = describe.stacks(sorted(evidence, key=lambda rank: rank.rank), set())
    return Cause(kind, (), summary, advice=advice, exit_code=exit_code, stacks=stacks)


def _when(rank: RankEvidence) -> tuple[float, int]:
    """Sorts ranks by when they failed."""
    return (rank.error.time if rank.error else rank.ended_at or 0), rank.rank


def _left(rank: RankEvidence) -> float | None:
    """When it left the job of its own accord, if it did."""
    error = rank.error or rank.last_failure
    if error and error.blame != "own":
        return rank.left_at if rank.left_at is not None and rank.left_at < error.time else None
    if rank.left_at is None and rank.exit_code == 0:
        return rank.ended_at or 0
    return rank.left_at


def _as_raised(rank: RankEvidence) -> RankEvidence:
    return dataclasses.replace(rank, error=rank.own_trouble)


def _place(frames: Sequence[Frame]) -> Frame | None:
    return next((frame for frame in reversed(frames) if frame.user), None)


def _signature(rank: RankEvidence) -> object:
    """Equal for ranks that failed in the same way."""
    if rank.error:
        return rank.error.type, _place(rank.error.frames)
    return rank.start_error or (rank.exit_code, rank.out_of_memory)


class _Case:
    def __init__(self, evidence: Iterable[RankEvidence]) -> None:
        self.ranks = sorted(evidence, key=lambda rank: rank.rank)
        self.by_number = {rank.rank: rank for rank in self.ranks}
        self.waits = waits.find_waits(self.ranks)
        self.victims = sorted(filter(waits.is_victim, self.ranks), key=_when)
        errors = [rank.error or rank.last_failure for rank in self.victims]
        self.blames = {error.blame for error in errors if error}

    def decide(self) -> Cause | None:
        """The explanations are tried from the most specific to the least."""
        failed = sorted(filter(has_failed, self.ranks), key=_when)
        if own := [rank for rank in failed if not waits.is_victim(rank) or rank.out_of_memory]:
            unwinding = [rank for rank in self.ranks if rank.own_trouble and not has_failed(rank)]
            return self.failure([*own, *map(_as_raised, unwinding)])
        if not failed and not self.waits:
            return None
        awaited = [self.known(number) for number in sorted(waits.roots(self.waits))]
        if awaited:
            gone = [rank for rank in awaited if _left(rank) is not None]
        else:
            gone = self.left_before_errors()
        if cause := self.cleaning_up(gone):
            return cause
        if mismatch := waits.find_mismatch(self.ranks):
            return self.cleaning_up(map(self.known, mismatch.odd)) or self.mismatch(mismatch)
        if gone:
            return self.early_exit(gone)
        if failed and self.blames == {"peer"}:
            return dataclasses.replace(self.failure(failed), certain=False, advice=_NETWORK)
        if "mismatch" in self.blames:
            told = [r for r in self.victims if r.error and r.error.blame == "mismatch"]
            summary = f"{named(r.rank for r in told)} got data that does not fit the collective"
            return self.cause("mismatch", told, f"{summary}; its sender is not known")
        if awaited:
            return self.hang(awaited)
        if cycle := waits.in_deadlock(self.waits):
            return self.cleaning_up(map(self.known, sorted(cycle))) or self.deadlock(cycle)
        if self.waits:
            calls = describe.calls({n: wait.operation for n, wait in self.waits.items()})
            cause = self.cause("hang", map(self.known, self.waits), f"{calls}, and it does not end")
            return dataclasses.replace(cause, advice=_NETWORK, certain=False)
        if silent := [rank for rank in self.ranks if rank.left_at is None]:
            return self.hang(silent)
        return self.failure(failed)

    def left_before_errors(self) -> list[RankEvidence]:
        """Where no positions are known, as with JAX, these may be the reason for the errors."""
        left = {rank.rank: when for rank in self.ranks if (when := _left(rank)) is not None}
        hurt = [_when(rank)[0] for rank in self.victims if rank.rank not in left]
        if not hurt or ("timeout" in self.blames and 2 * len(left) > len(self.ranks)):
            return []  # most had finished, and gave up waiting for the rest
        # An exit is seen only when the kernel has finished with it, which may be after its effects.
        before = [n for n, when in left.items() if when < min(hurt)]
        return [self.known(n) for n in before or [n for n in left if left[n] < min(hurt) + 2]]

    def known(self, number: int) -> RankEvidence:
        return self.by_number.get(number) or RankEvidence(number)

    def failure(self, failed: list[RankEvidence]) -> Cause:
        first = failed[0]
        culprits = [rank for rank in failed if _signature(rank) == _signature(first)]
        who, code = named(rank.rank for rank in culprits), first.exit_code or 1
        exit_code = code if code > 0 else 128 - code
        if first.start_error:
            summary = f"{who} could not be started: {first.start_error}"
            is_crowded = first.start_error == NO_MORE_PROCESSES
            advice = "Or run fewer ranks on a node." if is_crowded else None
            cause = self.cause("start_failed", culprits, summary, advice)
            return dataclasses.replace(cause, error=first.start_error)
        if first.error and not first.out_of_memory:
            error = describe.headline(first.error)
            cause = self.cause("exception", culprits, f"{who} raised {error}", exit_code=exit_code)
            return dataclasses.replace(cause, error=error)
        if first.out_of_memory:
            summary = f"{who} ran out of memory, and the kernel killed it"
            return self.cause("out_of_memory", culprits, summary, exit_code=exit_code)
        if code > 0:
            return self.cause("exit", culprits, f"{who} exited with code {code}", exit_code=code)
        summary = f"{who} died of {signal_name(-code)}"
        advice = None if -code in _CRASHES else _FROM_OUTSIDE
        return self.cause("signal", culprits, summary, advice=advice, exit_code=exit_code)

    def cleaning_up(self, strays: Iterable[RankEvidence]) -> Cause | None:
        """Ranks that went their own way in a `finally` or an `except` did so for an error."""
        raising = [rank for rank in strays if rank.own_trouble]
        if not raising:
            return None
        cause = self.failure([_as_raised(rank) for rank in raising])
        return dataclasses.replace(cause, certain=False)  # it may yet say so itself

    def deadlock(self, cycle: set[int]) -> Cause:
        departed = {number for number in cycle if waits.broke_routine(self.known(number))}
        if departed and departed != cycle:
            blamed, how = departed, "after leaving the order of earlier steps"
        else:
            blamed, how = waits.least_crowded(self.waits, cycle), "which the others never call"
        calls = describe.calls({number: self.waits[number].operation for number in blamed})
        summary = f"ranks wait for each other: {calls}, {how}"
        return self.cause("mismatch", map(self.known, sorted(blamed)), summary)

    def mismatch(self, found: waits.Mismatch) -> Cause:
        usual = {n: call for n, call in found.calls.items() if n not in found.odd}
        summary = describe.calls({number: found.calls[number] for number in found.odd})
        summary += f", but {describe.calls(usual)}" if usual else "; no majority says who is wrong"
        culprit, call = self.known(found.odd[0]), found.calls[found.odd[0]]
        cause = self.cause("mismatch", map(self.known, found.odd), summary)
        cause = dataclasses.replace(cause, certain=found.settled)
        # The culprit may have got past the call, and its stack would then point somewhere else.
        sites = [c.site for c in (call, *culprit.calls) if c.site and c.name == call.name]
        moved_on = (
            culprit.rank not in self.waits or self.waits[culprit.rank].operation.seq != call.seq
        )
        if sites and (cause.location is None or (moved_on and not culprit.error)):
            file, _, line = (call.site or sites[-1]).rpartition(":")
            return dataclasses.replace(cause, location=Location(file, int(line)), source="")
        return cause

    def early_exit(self, gone: list[RankEvidence]) -> Cause:
        exited = gone[0].exit_code is not None
        summary = f"{named(rank.rank for rank in gone)} {'exited' if exited else 'left the job'}"
        cause = self.cause("early_exit", gone, f"{summary} while other ranks still needed it")
        return dataclasses.replace(cause, certain=exited)

    def hang(self, culprits: list[RankEvidence]) -> Cause:
        how: dict[str, list[int]] = defaultdict(list)
        for rank in culprits:
            if rank.rank not in self.by_number:
                how["left no dump, and did not arrive"].append(rank.rank)
            elif rank.stopped:
                how["is stopped (SIGSTOP, or a debugger)"].append(rank.rank)
            elif not rank.responsive:
                how["is stuck and holds the GIL"].append(rank.rank)
            elif any(wait.operation.group == "init" for wait in self.waits.values()):
                how["never joined the job"].append(rank.rank)
            else:
                how["is stuck"].append(rank.rank)
        summary = "; ".join(describe.agree(ranks, text) for text, ranks in how.items())
        if error := culprits[0].own_trouble:
            summary += f" while handling {describe.headline(error)}"
        if "timeout" in self.blames:
            summary += ", and the others timed out waiting"
        return self.cause("hang", culprits, summary)

    def cause(
        self,
        kind: str,
        culprits: Iterable[RankEvidence],
        summary: str,
        advice: str | None = None,
        exit_code: int = 1,
    ) -> Cause:
        blamed = list(culprits)
        numbers = {rank.rank for rank in blamed}
        place = next(filter(None, (_place(_frames(rank)) for rank in blamed)), None)
        others = {n: wait for n, wait in self.waits.items() if n not in numbers}
        hurt = [r.rank for r in self.victims if r.rank not in numbers and r.rank not in others]
        updated = self.by_number | {rank.rank: rank for rank in blamed}
        return Cause(
            kind=kind,
            ranks=tuple(sorted(numbers)),
            summary=summary,
            location=Location(place.file, place.line, place.function) if place else None,
            source=place.source if place else "",
            hosts=tuple(sorted({rank.host for rank in blamed if rank.host})),
            advice=advice or _ADVICE[kind],
            waiting=describe.waiting(others, hurt),
            stacks=describe.stacks([updated[number] for number in sorted(updated)], numbers),
            exit_code=exit_code,
        )


_NETWORK = "No rank is seen to be at fault. Check the network between the nodes, and the devices."


def _frames(rank: RankEvidence) -> Sequence[Frame]:
    error: Error | None = rank.error
    return (error.frames if error else ()) or rank.exit_stack or rank.stack
