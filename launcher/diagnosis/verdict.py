"""Tell the culprits from their victims."""

import dataclasses
import signal
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from launcher.diagnosis import (
    classics,
    describe,
    exits,
    memory,
    mismatches,
    numbering,
    positions,
    pytext,
    quiet,
    shapes,
    spawned,
    threads,
    waits,
    world,
    writers,
)
from launcher.diagnosis.mismatches import Mismatch
from launcher.errors import NO_MORE_PROCESSES
from launcher.model.evidence import Cause, Exhaustion, Location, Operation, RankEvidence
from launcher.model.report import signal_name
from launcher.worker.ranges import named

_ADVICE = {
    "exception": "Fix this error first: it came before any that other ranks show.",
    "start_failed": "Check job.command, job.python and job.cwd on that node.",
    "exit": "Read the end of that rank's stderr.log for why it chose to exit.",
    "signal": "A crash in native code: check the libraries called from that line.",
    "early_exit": "Every rank must make the same collective calls. Check for uneven data, and for "
    "an exit that only some ranks take.",
    "hang": "Look at what that line waits for. If it is only slow, raise the timeout.",
    "mismatch": "Every rank must make the same calls, in the same order, with the same shapes. "
    "Look for a branch on the rank or on the data.",
}
_FROM_OUTSIDE = "Something sent it that signal: a user, a scheduler, or the kernel (see dmesg)."
_BAD_DEVICE = "That is a fault of the device. See dmesg on that host, and run without it."
_BAD_KERNEL = (
    "A device reports an error some time after the kernel that caused it, so the line may be a "
    "later one. Running with blocking launches (CUDA_LAUNCH_BLOCKING=1) finds the kernel."
)
_STUCK_DEVICE = (
    "Its device is held up, rather than its Python. Look for an error in its stderr.log and in "
    "dmesg on that host, and for a kernel that does not end."
)
_LOST_CONTACT = "The ranks lost their connections while all were alive."
_NOBODY_MISSING = "Every rank has made the call. Look for a send or a receive that has no partner."
_NO_PARTNER = "Check the peer of each of these calls: one of them is not the one that was meant."
_NOBODY_MISSING_ON_DEVICES = (
    "Every rank has queued it, so a device is held up in it or before it. The recorder does not "
    "show which has begun it; some backends record that with flight_recorder.timing=true."
)
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


def has_failed(rank: RankEvidence) -> bool:
    return bool(rank.start_error or rank.error or rank.exit_code)


def diagnose(evidence: Iterable[RankEvidence]) -> Cause | None:
    """Why the job failed or is stuck, or None if nothing is wrong. Order does not matter."""
    ranks = sorted(evidence, key=lambda rank: rank.rank)
    cause = _Case(ranks).decide()
    cause = spawned.look_inside(cause, ranks, diagnose)
    if cause and (advice := classics.joined_again([r for r in ranks if r.rank in cause.ranks])):
        return dataclasses.replace(cause, advice=advice)
    return cause and writers.with_the_writer(cause, ranks)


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


def _signature(rank: RankEvidence) -> object:
    """Equal for ranks that failed in the same way."""
    if rank.error:
        return rank.error.type, threads.place(rank.error.frames)
    return rank.start_error or (
        rank.exit_code,
        rank.out_of_memory,
        rank.abort and rank.abort.message,
    )


def _is_a_symptom(rank: RankEvidence, found: Mismatch) -> bool:
    """Whether a rank's own failure can follow from the wrong data that a mismatch gave it."""
    is_in_a_call = any(call.state != "done" for call in rank.calls[-1:])
    if rank.rank not in found.calls or rank.start_error or (rank.abort and rank.abort.is_hardware):
        return False
    if rank.error:
        return is_in_a_call or (found.is_recent and rank.rank not in found.odd)
    return is_in_a_call and (
        rank.out_of_memory or rank.exit_code in (-signal.SIGABRT, -signal.SIGSEGV)
    )


class _Case:
    def __init__(self, ranks: Sequence[RankEvidence]) -> None:
        self.ranks = positions.settled(numbering.marked(ranks))
        self.by_number = {rank.rank: rank for rank in self.ranks}
        self.graph = waits.Graph(self.ranks)
        self.waits = self.graph.waits
        self.victims = sorted(filter(waits.is_victim, self.ranks), key=_when)
        errors = [rank.error or rank.last_failure for rank in self.victims]
        self.blames = {error.blame for error in errors if error}

    def decide(self) -> Cause | None:
        """The explanations are tried from the most specific to the least."""
        failed = sorted(filter(has_failed, self.ranks), key=_when)
        mismatch = mismatches.find(self.ranks, self.graph)
        own = [rank for rank in failed if not waits.is_victim(rank) or rank.out_of_memory]
        wrong_sizes = world.wrong_sizes(self.ranks)
        if wrong_sizes and all(rank.rank in wrong_sizes for rank in own):
            return self.wrong_world_size(wrong_sizes)
        if own and not (mismatch and all(_is_a_symptom(rank, mismatch) for rank in own)):
            unwinding = [rank for rank in self.ranks if rank.own_trouble and not has_failed(rank)]
            return self.failure([*own, *map(_as_raised, unwinding)])
        if doubled := self.waiting_for_doubles():
            return doubled
        is_doomed = mismatch and any(call.state == "failed" for call in mismatch.calls.values())
        if not (failed or self.waits or self.graph.left_behind or is_doomed):
            return None
        awaited = [self.known(number) for number in sorted(self.graph.roots())]
        if awaited:
            gone = [rank for rank in awaited if _left(rank) is not None]
        else:
            gone = self.left_before_errors()
        if cause := self.cleaning_up(gone):
            return cause
        if mismatch:
            odd = [self.known(number) for number in mismatch.odd]
            return self.cleaning_up(r for r in odd if r not in own) or self.mismatch(mismatch, own)
        if gone:
            return self.early_exit(gone)
        if failed and self.blames == {"peer"} and not self.graph.left_behind:
            return self.lost_contact(failed)
        if "mismatch" in self.blames:
            told = [r for r in self.victims if r.error and r.error.blame == "mismatch"]
            summary = f"{named(r.rank for r in told)} got data that does not fit the collective"
            return self.cause("mismatch", told, f"{summary}; its sender is not known")
        if astray := world.calls_to_nobody(self.graph):
            summary = f"{describe.calls(astray)}, but {world.the_job_has(self.ranks)}"
            return self.strayed(sorted(astray), astray, summary, world.NO_SUCH_PEER)
        if awaited and world.are_absent(self.graph.roots(), self.graph):
            # A job's ranks may be waiting for processes that are doing well.
            is_harmless = self.ranks[0].world_size and not failed
            return None if is_harmless else world.waiting_for_the_absent(self.graph)
        if awaited:
            return self.hang([rank for rank in awaited if world.exists(rank.rank, self.ranks)])
        return self.all_waiting() or (self.all_timed_out(failed) if failed else None)

    def left_before_errors(self) -> list[RankEvidence]:
        """Where no positions are known, these may be the reason for the errors."""
        left = {rank.rank: when for rank in self.ranks if (when := _left(rank)) is not None}
        hurt = [_when(rank)[0] for rank in self.victims if rank.rank not in left]
        if not hurt or ("timeout" in self.blames and 2 * len(left) > len(self.ranks)):
            return []  # most had finished, and gave up waiting for the rest
        # An exit is seen only when the kernel has finished with it, which may be after its effects.
        before = [n for n, when in left.items() if when < min(hurt)]
        return [self.known(n) for n in before or [n for n in left if left[n] < min(hurt) + 2]]

    def known(self, number: int) -> RankEvidence:
        return self.by_number.get(number) or RankEvidence(number)

    # Failures.

    def failure(self, failed: list[RankEvidence]) -> Cause:
        first = failed[0]
        culprits = [rank for rank in failed if _signature(rank) == _signature(first)]
        who, code = named(rank.rank for rank in culprits), first.exit_code or 1
        exit_code = code if code > 0 else 128 - code
        if first.start_error:
            summary = f"{who} could not be started: {first.start_error}"
            is_crowded = first.start_error == NO_MORE_PROCESSES
            advice: str | None = "Or run fewer ranks on a node." if is_crowded else first.lacks
            cause = self.cause("start_failed", culprits, summary, advice)
            return dataclasses.replace(cause, error=first.start_error)
        if first.abort and not (first.error and first.error.traceback):
            summary = f"{who} was aborted by its watchdog: {first.abort.message}"
            advice = _BAD_DEVICE if first.abort.is_hardware else _BAD_KERNEL
            return self.cause("signal", culprits, summary, advice, exit_code)
        if first.error and not first.out_of_memory:
            error = describe.headline(first.error)
            summary = f"{who} raised {error}"
            advice = _BAD_DEVICE if first.error.is_hardware else first.lacks or first.error.advice
            cause = self.cause("exception", culprits, summary, advice, exit_code)
            return dataclasses.replace(cause, error=error)
        if first.out_of_memory:
            summary, advice = memory.explain(who, first.exhaustion or Exhaustion())
            return self.cause("out_of_memory", culprits, summary, advice, exit_code)
        if code > 0:
            return self.cause("exit", culprits, f"{who} exited with code {code}", first.lacks, code)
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

    def lost_contact(self, failed: list[RankEvidence]) -> Cause:
        advice = _LOST_CONTACT
        if len({rank.host for rank in self.ranks}) > 1:
            advice += " Check the network between their hosts."
        return dataclasses.replace(self.failure(failed), certain=False, advice=advice)

    # Ranks that went different ways.

    def mismatch(self, found: Mismatch, symptoms: Sequence[RankEvidence]) -> Cause:
        classic = shapes.recognise(self.ranks, found.calls)
        classic = classic or classics.recognise(self.ranks, found.calls)
        shown = shapes.in_contrast(found.calls)
        has_majority = len(found.odd) < len(found.calls)
        odd = found.odd
        if classic.ranks and set(classic.ranks) < found.calls.keys():
            odd, has_majority = classic.ranks, True
        usual = {n: call for n, call in shown.items() if n not in odd}
        summary = describe.calls({number: shown[number] for number in odd})
        if usual:
            summary += f", but {describe.calls(usual)}"
        elif not has_majority and len({describe.operation(c) for c in shown.values()}) > 1:
            summary += "; no majority says who is wrong"
        else:
            summary += ", while the others were in a collective from C++"
        for rank in symptoms[:1]:
            effect = f"raised {describe.headline(rank.error)[:100]}" if rank.error else "was killed"
            summary += f". As a result, rank {rank.rank} {effect}"
        cause = self.strayed(odd, found.calls, summary, classic.advice)
        return dataclasses.replace(cause, certain=found.settled)

    def strayed(
        self, odd: Sequence[int], calls: Mapping[int, Operation], summary: str, advice: str | None
    ) -> Cause:
        cause = self.cause("mismatch", map(self.known, odd), summary, advice)
        cause = dataclasses.replace(cause, places=describe.places(map(self.known, calls), calls))
        # A rank may have got past the call, and its stack would then point somewhere else.
        for call in (calls[number] for number in odd if number in calls):
            file, _, line = call.site.rpartition(":")
            place = cause.location
            if place and (place.file, str(place.line)) == (file, line):
                break
            if line.isdecimal() and (place is None or not pytext.is_library(file)):
                location = Location(file, int(line))
                return dataclasses.replace(cause, location=location, source=call.source)
        return cause

    def wrong_world_size(self, calls: Mapping[int, Operation]) -> Cause:
        cause = self.strayed(sorted(calls), calls, world.summary(calls, self.ranks), world.ADVICE)
        # Whom the others wait for follows from sizes that are wrong.
        return dataclasses.replace(cause, waiting=())

    def early_exit(self, gone: list[RankEvidence]) -> Cause:
        numbers = {rank.rank for rank in gone}
        calls = {n: wait.operation for n, wait in self.waits.items() if wait.missing & numbers}
        classic = classics.recognise(self.ranks, calls)
        advice, exited = classic.advice, gone[0].exit_code is not None
        is_certain = exited or gone[0].has_finished
        if 0 < len(calls) == len(self.ranks) - len(gone) < len(gone):
            summary = f"{describe.calls(calls)}, but {named(numbers)} had finished"
            cause = self.strayed(sorted(calls), calls, summary, advice)
            return dataclasses.replace(cause, certain=is_certain)
        summary = f"{named(numbers)} {'exited' if exited else 'left the job'}"
        cause = self.cause(
            "early_exit", gone, f"{summary} while other ranks still needed it", advice
        )
        stranded = [
            r
            for r in self.ranks
            if r.rank in calls or (waits.is_victim(r) and r.rank not in numbers)
        ]
        return dataclasses.replace(
            cause, certain=is_certain, places=describe.places(stranded, calls)
        )

    def waiting_for_doubles(self) -> Cause | None:
        calls = {r.rank: r.joined_again for r in self.ranks if r.joined_again}
        stuck = {n: call for n, call in calls.items() if call.state != "done"}
        if not stuck:
            return None
        summary = f"a child process of {named(stuck)} called {stuck[min(stuck)].name} again"
        return self.strayed(sorted(stuck), stuck, summary, None)

    def deadlock(self, cycle: set[int]) -> Cause:
        calls = {number: self.waits[number].operation for number in cycle}
        departed = {number for number in cycle if mismatches.broke_routine(self.known(number))}
        if departed and departed != cycle:
            blamed, how = departed, "after leaving the order of earlier steps"
        else:
            blamed, how = self.graph.least_crowded(cycle), "which the others never call"
        times = {n: classics.times_made(self.known(n), calls[n]) for n in blamed}
        if 1 in times.values() and max(times.values()) > 2:
            blamed = {number for number, count in times.items() if count == 1}
        summary = describe.calls({number: calls[number] for number in blamed})
        classic = classics.recognise(self.ranks, calls)
        summary = f"ranks wait for each other: {summary}, {how}"
        return self.strayed(sorted(blamed), calls, summary, classic.advice)

    # Hangs.

    def hang(self, culprits: list[RankEvidence]) -> Cause:
        how: dict[str, list[int]] = defaultdict(list)
        for rank in culprits:
            how[self.how_stuck(rank)].append(rank.rank)
        summary = "; ".join(describe.agree(ranks, text) for text, ranks in list(how.items())[:3])
        if len(how) > 3:
            summary += "; and so on"
        first = culprits[0]
        if error := first.own_trouble:
            summary += f" while handling {describe.headline(error)}"
        if "timeout" in self.blames and not waits.is_victim(first):
            summary += ", and the others timed out waiting"
        on_device = first.rank in self.graph.late or first.rank in self.graph.left_behind
        advice = exits.ADVICE if first.is_exiting else None
        summary += self.watchdog_said()
        cause = self.cause("hang", culprits, summary, _STUCK_DEVICE if on_device else advice)
        places = describe.places_in_a_library(self.ranks, set(cause.ranks))
        return dataclasses.replace(cause, places=places)

    def how_stuck(self, rank: RankEvidence) -> str:
        if rank.rank not in self.by_number:
            return "left no dump, and did not arrive"
        if call := self.graph.left_behind.get(rank.rank):
            return f"is still in {describe.operation(call)}, which its peers have completed"
        if call := self.graph.late.get(rank.rank):
            return f"has queued {describe.operation(call)}, but its device never started it"
        if rank.stopped:
            return "is stopped (SIGSTOP, or a debugger)"
        if rank.is_exiting:
            return exits.predicate(rank)
        thread = threads.awaited(rank)
        if thread and thread.error:
            error = describe.headline(thread.error)
            return f"waits for {describe.whose(thread)}, which died of {error}"
        stuck = f"is stuck in {describe.whose(thread)}" if thread else "is stuck"
        if not rank.responsive:
            return f"{stuck} and holds the GIL"
        if any(wait.operation.group == "init" for wait in self.waits.values()):
            return "never joined the job"
        return stuck

    def watchdog_said(self) -> str:
        rank = next((rank for rank in self.victims if rank.abort), None)
        return (
            f". The watchdog of rank {rank.rank} said: {rank.abort.message}"
            if rank and rank.abort
            else ""
        )

    def all_waiting(self) -> Cause | None:
        """Nobody is held up by a rank that is free to move."""
        if cycle := self.graph.deadlock():
            # A send or receive on a device does not block its host, so those need not be waiting.
            directs = [
                n
                for n in cycle
                if not any(e.seq for e in self.graph.queues.get(n, [self.waits[n].operation]))
            ]
            if lagging := self.graph.lagging(n for n in directs if n in self.graph.queues):
                cause = self.hang([self.known(number) for number in sorted(lagging)])
                return dataclasses.replace(cause, places=describe.places(map(self.known, cycle)))
            return self.cleaning_up(map(self.known, sorted(cycle))) or self.deadlock(cycle)
        if not (calls := self.graph.unexplained()):
            return None
        # The recorder does not say which members of a batch are done, so a partner may be spent.
        if not any(call.seq for call in calls.values()) and (lone := self.graph.unmatched()):
            summary = f"{describe.calls(lone)}, and no partner is queued"
            cause = self.strayed(sorted(lone), calls | lone, summary, _NO_PARTNER)
            return dataclasses.replace(cause, certain=False)
        summary = f"{describe.calls(calls, 'is in')}, and it does not end"
        on_devices = any(call.queued for call in calls.values())
        advice = _NOBODY_MISSING_ON_DEVICES if on_devices else _NOBODY_MISSING
        if lagging := self.graph.lagging(calls):
            summary += f"; {named(lagging)} stopped queueing work before the others did"
        culprits = [self.known(number) for number in sorted(lagging or calls)]
        cause = self.cause("hang", culprits, summary + self.watchdog_said(), advice)
        return dataclasses.replace(
            cause, certain=False, places=describe.places(map(self.known, calls))
        )

    def all_timed_out(self, failed: list[RankEvidence]) -> Cause:
        staying = [rank for rank in self.ranks if rank.left_at is None]
        silent = [rank for rank in staying if not waits.is_victim(rank)] or staying
        return self.hang(silent) if silent else self.failure(failed)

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
        updated = self.by_number | {rank.rank: rank for rank in blamed}
        everyone = [updated[number] for number in sorted(updated)]
        others = {n: wait for n, wait in self.waits.items() if n not in numbers}
        unplaced = {r.rank: "did not answer" for r in self.ranks if not r.responsive}
        unplaced |= {rank.rank: "lost contact, and failed" for rank in self.victims}
        unplaced = {n: text for n, text in unplaced.items() if n not in numbers and n not in others}
        cause = quiet.about(kind, blamed, everyone, summary, advice or _ADVICE[kind])
        return dataclasses.replace(
            cause, waiting=describe.waiting(others, unplaced, numbers), exit_code=exit_code
        )
