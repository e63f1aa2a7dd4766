"""Look at a rank's main thread many times a second: where it is, and whether it waits for others.

The agent gets a summary of each training step, which diagnosis/stragglers.py compares, and of
each of the `periods`.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable
from types import FrameType

from . import frames, periods, threads
from .descriptor import Descriptor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Protocol

    Line = tuple[str, int, str]

    class Pacer(Protocol):
        """What a framework can tell about the rank. It is asked in the observer's thread."""

        runs_ahead: bool
        """See `Pace.runs_ahead`."""
        is_on_a_device: bool
        """If so, samples do not show when the rank's work is done."""
        optimizer_steps: int | None
        wait_for_an_optimizer: float
        """For how many seconds other steps may be only the start of a program that has one."""

        def steps(self) -> int:
            """A count that goes up with each training step."""

        def training_steps(self) -> int:
            """The same, without calls such as a program makes while it sets itself up."""

        def steps_are_calls(self) -> bool:
            """See `Samples`, as for the next."""

        def is_alone(self) -> bool: ...

        def is_waiting(self, frame: FrameType, is_asleep: Callable[[], bool]) -> bool:
            """`frame` is the main thread's innermost."""

        def collectives(self) -> dict[str, int]:
            """How many the rank has made, by the members of their group."""

        def settle(self, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
            """Correct `busy` where samples cannot tell it. Steps may be held for a later call."""

    class Loader(Protocol):
        workers: dict[str, str]
        """The `name` of the processes that load data, and the file in which they `work`."""

        def is_starting(self, frame: FrameType) -> bool | None:
            """Whether the loader that the thread is in starts an epoch. None if it is in none."""


_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.016, 0.25
_PAUSE_FOR_PERIODS_ALONE = 0.04
_SAMPLES_A_STEP = 25
_SHORTEST_STEP = 0.05
"""Shorter ones are taken together."""
_LEISURE_AFTER, _MOST_LEISURE = 3, 3
"""After so many seconds, such steps are sampled less often, by up to that factor."""
_BATCH_STEPS, _BATCH_SECONDS = 3, 0.4
_LONGEST_BATCH = 2
_LATELY = 10
_MOST_LINES = 6
_GOLDEN_RATIO = 0.6180339887
_STATE, _PAGES = 0, 21
"""Fields of a thread's `stat`, after its name."""
_NOTABLE_PAGES = 256


def last_step() -> int:
    return int(os.environ.get("LAUNCH_STOP_AFTER_STEPS") or 0)


class Sampler:
    def __init__(self, send: Callable[..., None], main_thread: Callable[[], int | None]) -> None:
        self.send, self.main_thread = send, main_thread
        self.pacer: Pacer | None = None
        """Set by the framework whose group the rank has joined, or else that trains in it."""
        self.loader: Loader | None = None
        self.sends_pace = False
        self.periods = periods.Periods()
        self.last_step = 0
        """That of job.stop_after_steps, until the agent has been told of it."""
        self.due_at: float | None = None
        """None while it is off."""
        self.is_own: dict[str, bool] = {}
        self.status: Descriptor | None = None
        self.phase = self.last_step_took = self.sampled_at = 0.0
        self.count = self.most_pages = 0
        self.grew_at: Line | None = None
        self.began: float | None = None
        self.busy, self.leisure = 0.0, 1.0
        self.lines: dict[Line, float] = {}
        self.batch: list[dict[str, Any]] = []
        self.counted: deque[tuple[float, dict[str, int], float]] = deque()
        """Of late: a time, the collectives made by then, and the seconds spent waiting."""
        self.waited = 0.0
        self.settled: list[dict[str, Any]] = []

    def start(self, sends_pace: bool) -> None:
        self.sends_pace = sends_pace
        self.last_step = last_step()
        self.periods.collector.install()
        self.due_at = self.sampled_at = time.monotonic()

    def stop(self) -> None:
        self.due_at = self.began = None

    def sample(self) -> None:
        now, pacer = time.monotonic(), self.pacer
        seconds, self.sampled_at = now - self.sampled_at, now
        self._schedule(now)
        frame = threads.current_frames().get(self.main_thread() or 0)
        if pacer is None or frame is None:
            return
        line, count = self._line(frame), pacer.steps()
        status = self._main_threads_status()
        is_waiting = pacer.is_waiting(frame, lambda: status[_STATE] == b"S")
        self._tell_where_it_grows(status, line)
        if pacer.steps_are_calls() != self.periods.counts_calls:
            self.periods.start_again(pacer.steps_are_calls())
        activity = self._activity(frame, is_waiting)
        self.periods.add(now, seconds, pacer.training_steps(), activity, line)
        if self.periods.is_due(now):
            self.send_period()
        if self.last_step and self._has_been_rehearsed(now, pacer):
            self.last_step = 0
            self.send_period()
            self.send("rehearsed")
        if self.sends_pace:
            self._add_to_step(now, seconds, count, is_waiting, line)

    def _has_been_rehearsed(self, now: float, pacer: Pacer) -> bool:
        """For a program with no optimizer. With one, its framework knows a better moment."""
        if pacer.optimizer_steps or pacer.training_steps() <= self.last_step:
            return False
        may_have_one_later = now - (self.periods.first_began or now) < pacer.wait_for_an_optimizer
        return not may_have_one_later and not threads.any_is_saving(self.main_thread())

    def _activity(self, frame: FrameType, is_waiting: bool) -> int:
        epoch_starts = self.loader.is_starting(frame) if self.loader and not is_waiting else None
        if epoch_starts is None:
            return periods.WAITING if is_waiting else periods.COMPUTING
        return periods.STARTING_AN_EPOCH if epoch_starts else periods.LOADING

    def _add_to_step(
        self, now: float, seconds: float, count: int, is_waiting: bool, line: Line | None
    ) -> None:
        assert self.pacer
        if is_waiting:
            self.waited += seconds
        else:
            self.busy += seconds
        if line and (self.pacer.runs_ahead or not is_waiting):
            self.lines[line] = self.lines.get(line, 0) + seconds
        shortest = _SHORTEST_STEP * self.leisure
        if count != self.count and (self.began is None or now - self.began >= shortest):
            self._end_step(now, count)
        is_late = not self.counted or now - self.counted[-1][0] >= _LONGEST_BATCH
        is_full = len(self.batch) >= _BATCH_STEPS
        is_full = is_full and now - self.batch[0]["start"] >= _BATCH_SECONDS * self.leisure
        if is_late or is_full:
            self._send_batch(now, self.pacer)

    def _schedule(self, now: float) -> None:
        """The pauses are uneven, or they could fall in with the rhythm of the steps. `random`
        would be an import that the program has not made."""
        pause = _PAUSE_FOR_PERIODS_ALONE
        if self.sends_pace:
            step = max(self.last_step_took, now - (self.began or now))
            pause = min(max(step / _SAMPLES_A_STEP, _SHORTEST_PAUSE * self.leisure), _LONGEST_PAUSE)
            pause = pause if self.began else 2 * pause
            if self._has_fine_steps():
                pause = min(pause, self.periods.fine.pause(now) or pause)
        self.phase = (self.phase + _GOLDEN_RATIO) % 1
        self.due_at = now + pause * (0.75 + self.phase / 2)

    def _has_fine_steps(self) -> bool:
        pacer = self.pacer
        return bool(
            self.sends_pace and pacer and not (pacer.is_on_a_device or pacer.steps_are_calls())
        )

    def send_period(self) -> None:
        if (pacer := self.pacer) is None or self.due_at is None:
            return
        count, end = pacer.training_steps(), self.sampled_at
        if end <= self.periods.began and count > self.periods.count:
            end = time.monotonic()  # for steps that have come after the last sample
        if (found := self.periods.take(end, count)) is None:
            return
        period = found["period"]
        if not period["waiting"] and (share := self._waiting_on_its_device()):
            length = period["end"] - period["start"]
            period["waiting"] = min(share * length, length - period["data"] - period["collecting"])
        if not self._has_fine_steps():
            found["works"] = []
        found |= {"steps": count, "steps_are_calls": self.periods.counts_calls}
        self.send(
            "period",
            **found,
            is_alone=pacer.is_alone(),
            workers=self.loader and self.loader.workers,
        )

    def _waiting_on_its_device(self) -> float | None:
        """As a share of its time. Gaps say nothing without the other ranks'."""
        if self.waited or not self.settled or "gaps" in self.settled[0]:
            return None
        return float(1 - sum(step["busy"] for step in self.settled) / len(self.settled))

    def _end_step(self, now: float, count: int) -> None:
        if self.began is not None:
            # One long step, such as the first, says little about the next.
            self.last_step_took = min(now - self.began, 2 * self.last_step_took or _SHORTEST_STEP)
            step = {"start": self.began, "end": now, "count": max(1, count - self.count)}
            lines = sorted(self.lines.items(), key=lambda item: -item[1])[:_MOST_LINES]
            self.batch.append({**step, "busy": self.busy / (now - self.began), "lines": lines})
            are_short = now - self.began < _SHORTEST_STEP * (count - self.count) / 2
            age = now - (self.periods.first_began or now)
            self.leisure = min(max(1, age / _LEISURE_AFTER), _MOST_LEISURE) if are_short else 1
        self.began, self.count, self.busy, self.lines = now, count, 0, {}

    def _send_batch(self, now: float, pacer: Pacer) -> None:
        counts = pacer.collectives()
        self.counted.append((now, counts, self.waited))
        while len(self.counted) > 2 and now - self.counted[1][0] >= _LATELY:
            self.counted.popleft()
        batch, self.batch = self.batch, []
        if steps := pacer.settle(batch):
            self.settled = steps
            reach = max(_LONGEST_BATCH, 2 * self.last_step_took)
            before = next((c for at, c, _ in reversed(self.counted) if now - at > reach), None)
            before = before or self.counted[0][1]
            groups = [group for group, count in counts.items() if count != before.get(group, 0)]
            self.send("pace", steps=steps, groups=groups, runs_ahead=pacer.runs_ahead)

    def _line(self, frame: FrameType | None) -> Line | None:
        """The innermost that is the user's."""
        while frame is not None:
            code = frame.f_code
            if (is_own := self.is_own.get(code.co_filename)) is None:
                is_own = self.is_own[code.co_filename] = frames.is_the_users(frame)
            if is_own:
                return code.co_filename, frame.f_lineno or 0, code.co_name
            frame = frame.f_back
        return None

    def _main_threads_status(self) -> list[bytes]:
        if self.status is None or not self.status.is_ours():
            path = f"/proc/self/task/{os.getpid()}/stat"
            self.status = Descriptor(os.open(path, os.O_RDONLY))
        return os.pread(self.status.number, 512, 0).rpartition(b") ")[2].split(None, _PAGES + 1)

    def _is_asleep(self) -> bool:
        return self._main_threads_status()[_STATE] == b"S"

    def _tell_where_it_grows(self, status: list[bytes], line: Line | None) -> None:
        """A rank that the kernel kills for memory leaves no stack. It was at such a line."""
        if (pages := int(status[_PAGES])) < self.most_pages + _NOTABLE_PAGES:
            return
        self.most_pages = pages
        if status[_STATE] == b"R" and line and line != self.grew_at:
            self.grew_at = line
            self.send("grows", line=line)

    def forget(self) -> None:
        """In a forked child."""
        self.stop()
        if self.status:
            self.status.close()
        self.status = None

    def glance(self) -> dict[str, Any]:
        """For `launch top`, and for the agent to tell when the job's files can be copied."""
        frame, pacer = threads.current_frames().get(self.main_thread() or 0), self.pacer
        seen: dict[str, Any] = {"line": self._line(frame)}
        seen["is_saving"] = threads.any_is_saving(self.main_thread())
        if pacer is None or frame is None:
            return seen
        seen |= {"is_waiting": pacer.is_waiting(frame, self._is_asleep)}
        seen |= {"steps": pacer.optimizer_steps}
        if self.due_at and self.counted and (seconds := self.sampled_at - self.counted[0][0]):
            _, before, waited = self.counted[0]
            made = sum(pacer.collectives().values()) - sum(before.values())
            seen |= {"rate": max(0, made) / seconds, "waiting": (self.waited - waited) / seconds}
            if not self.waited and self.settled:
                seen["waiting"] = self._waiting_on_its_device()
        return seen
