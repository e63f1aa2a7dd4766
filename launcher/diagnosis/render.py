"""A verdict as text."""

import os
import re
import shlex
import textwrap
import time
from collections.abc import Sequence

from launcher.diagnosis.messages import without_colours
from launcher.model.evidence import Cause, Location
from launcher.model.findings import JobFinding, StepTime
from launcher.model.live import Straggler
from launcher.model.report import Report
from launcher.worker.ranges import compress, named

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_WIDTH = 100
_PHASES = {"stragglers": "lost to stragglers"}


def here() -> str:
    """The working directory, or nothing if it has been removed."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def short(path: str | os.PathLike[str]) -> str:
    return os.fspath(path).removeprefix(here() + os.sep) if here() else os.fspath(path)


def duration(seconds: float) -> str:
    """In the largest unit, and the next one down."""
    minutes, rest = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))


def last_heard(moment: float | None, now: float) -> str:
    if moment is None:
        return "it has never been heard of"
    return f"last heard of {duration(max(0, now - moment))} ago, at {date(moment)}"


def printable(text: str) -> str:
    return _CONTROL.sub("?", text).encode(errors="replace").decode()


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.0f} {unit}" if count >= 10 or unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def growth(rate: float) -> str:
    """`rate` is in bytes a second."""
    return f"{size(60 * rate)} a minute" if rate >= 1e5 else f"{size(3600 * rate)} an hour"


def place(location: Location, cwd: str) -> str:
    function = f", in {location.function}" if location.function else ""
    file = location.file.removeprefix(cwd + os.sep) if cwd else location.file
    return f"{file}:{location.line}{function}"


def hosts(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")


def straggler(slow: Straggler, cwd: str) -> str:
    who = f"{named(slow.ranks)} of {slow.gang}" if slow.gang else named(slow.ranks)
    keeps = "keeps" if len(slow.ranks) == 1 else "keep"
    text = (
        f"{who} on {hosts(slow.hosts)} {keeps} the others waiting, so that a step "
        f"takes {slow.slowdown - 1:.0%} longer"
    )
    if slow.location is None:
        return f"{text}. No line stands out, so look at the machine and its devices"
    return _CONTROL.sub("?", f"{text}. The extra time goes to {place(slow.location, cwd)}")


def time_spent(report: Report) -> str:
    total = sum(report.time.values())
    parts = [
        f"{_PHASES.get(phase, phase)} {duration(seconds) if seconds >= 10 else f'{seconds:.1f} s'}"
        for phase, seconds in report.time.items()
        if seconds >= 0.05
    ]
    return f"{duration(total)}: {', '.join(parts)}"


def _field(name: str, text: str, wrap: bool = True) -> list[str]:
    text = without_colours(text)
    text = text if len(text) < 600 else f"{text[:600]}..."
    parts = textwrap.wrap(text, _WIDTH - 11, break_long_words=False, break_on_hyphens=False)
    lines = parts if wrap else [text]
    return [f"  {name if index == 0 else '':<9}{line}" for index, line in enumerate(lines)]


def _about(found: JobFinding, cwd: str) -> list[str]:
    lines = _field("what", found.summary)
    if found.location:
        lines += _field("where", place(found.location, cwd), wrap=False)
    return [*lines, *_field("try", found.advice)]


def finding(found: JobFinding, cwd: str, goes_on: bool) -> str:
    headline = f"found {found.kind}; the job goes on" if goes_on else f"found {found.kind}"
    return printable("\n".join([headline, *_about(found, cwd)]))


def finding_in_short(found: JobFinding) -> str:
    of_a_gang = f" of {found.gang}" if found.gang else ""
    return f"{found.kind} on {named(found.ranks)}{of_a_gang}"


def step_time(timed: StepTime) -> str:
    if not timed.seconds:
        return "the steps were over before they could be timed"
    shares = {
        "computing": timed.computing,
        "waiting for data": timed.data,
        "waiting for other ranks": timed.waiting,
        "collecting garbage": timed.collecting,
    }
    took = f"{timed.seconds:.1f} s" if timed.seconds >= 1 else f"{1000 * timed.seconds:.3g} ms"
    parts = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
    return f"a step{f' of {timed.gang}' if timed.gang else ''} takes {took}: {parts}"


def outcome_of_a_check(report: Report) -> str:
    """What follows the verdict of `launch check`."""
    wrong = ", ".join(each.kind for each in report.findings if each.is_wrong)
    outcome = "nothing was found"
    if wrong:
        outcome = f"the training is wrong ({wrong})"
    elif report.cause:
        outcome = "the job did not get through its steps; see the verdict above"
    elif report.findings:
        outcome = "no fault was found in the training, but see the findings above"
    elif any(each.not_checked for each in report.step_times):
        outcome = "nothing was found, but not everything could be checked"
    elif not report.step_times:
        outcome = "no training steps were seen, so nothing could be checked"
    lines = []
    for each in report.step_times:
        lines += _field("time", step_time(each))
        for gap in each.not_checked:
            lines += _field("unseen", f"{each.gang}: {gap}" if each.gang else gap)
    return printable("\n".join([f"launch: check: {outcome}", *lines]))


def _findings(report: Report, has_told_them: bool) -> list[str]:
    lines = []
    for each in report.findings:
        lines += _field("found", finding_in_short(each))
        if not has_told_them:
            lines += _about(each, here())
    if lines and has_told_them:
        lines += _field("", "`launch report` has the evidence")
    return lines


def gang_of(cause: Cause) -> str:
    """The role, with the replica if it has several."""
    has_replicas = "." in cause.logs
    return f"{cause.role}, replica {cause.replica}" if has_replicas else str(cause.role)


def explain(cause: Cause, cwd: str, full: bool = False, stacks: int = 1) -> list[str]:
    """Everything after the headline, with files relative to `cwd`. Unless `full`, it fits on one
    screen."""
    lines = _field("role", gang_of(cause)) if cause.role else []
    lines += _field("what", cause.summary)
    if cause.location:
        lines += _field("where", place(cause.location, cwd), wrap=False)
        if cause.source:
            lines += _field("", f"  {cause.source}", wrap=False)
    only_repeats = cause.location and [group.ranks for group in cause.places] == [cause.ranks]
    everywhere = () if only_repeats and ", from " not in cause.places[0].text else cause.places
    places = everywhere if full else everywhere[:3]
    for index, group in enumerate(places):
        text = group.text.replace(cwd + os.sep, "") if cwd else group.text
        lines += _field("" if index else "at", f"{named(group.ranks)}: {text}")
    if rest := [rank for group in everywhere[len(places) :] for rank in group.ranks]:
        lines += _field("", f"and ranks {compress(rest)}")
    if cause.hosts:
        lines += _field("host", hosts(cause.hosts))
    # Each side of a mismatch has been named already, with its call and its line.
    sides = {rank for group in places for rank in group.ranks if cause.kind == "mismatch"}
    untold = [group for group in cause.waiting if full or not sides.issuperset(group.ranks)]
    waiting = untold if full else untold[:3]
    for index, group in enumerate(waiting):
        lines += _field("" if index else "waiting", f"{named(group.ranks)} {group.text}")
    if len(waiting) < len(untold):
        rest = [rank for group in untold[3:] for rank in group.ranks]
        lines += _field("", f"and ranks {compress(rest)}")
    blamed = set(cause.ranks)
    own = [group for group in cause.stacks if stacks > 1 or not blamed.isdisjoint(group.ranks)]
    if cause.kind == "timeout":
        own = sorted(cause.stacks, key=lambda group: len(group.ranks))
    for group in cause.stacks if full else own[:stacks]:
        text = group.text.replace(f'File "{cwd}{os.sep}', 'File "') if cwd else group.text
        stack = text.split("\n")
        room = (4 if places else 7) + sum(line.startswith("  Native ") for line in stack[-4:])
        if not full and len(stack) > room + 1:
            stack = ["  ...", *stack[-room:]]
        lines += _field("stack", named(group.ranks))
        lines += [f"{'':<11}{line if full else line[:200]}" for line in stack]
    for index, line in enumerate(cause.last_lines.splitlines()):
        lines += _field("" if index else "printed", line, wrap=False)
    if cause.advice:
        lines += _field("try", cause.advice.replace(cwd + os.sep, "") if cwd else cause.advice)
    lines += [line for note in cause.notes for line in _field("note", note)]
    return [_CONTROL.sub("?", line) for line in lines]


def verdict(
    report: Report,
    run_dir: str | os.PathLike[str],
    full: bool = False,
    has_told_findings: bool = False,
) -> str:
    tries = f" after {report.attempts} attempts" if report.attempts > 1 else ""
    told = report.cause.summary if report.cause else ""
    left_out = [each for each in report.excluded if each.reason not in told]
    stopped = [each for each in report.step_times if each.was_stopped]
    notes = [
        *(
            line
            for each in stopped[:1]
            for line in _field("note", f"job.stop_after_steps ended it after step {each.steps:,}")
        ),
        *_findings(report, has_told_findings),
        *(
            line
            for each in report.stragglers[:3]
            for line in _field("slow", straggler(each, here()))
        ),
        *(line for each in left_out for line in _field("left out", str(each))),
        *(_field("time", time_spent(report)) if report.attempts > 1 and report.time else ()),
        *(line for note in report.notes for line in _field("note", note)),
    ]
    notes = [_CONTROL.sub("?", line) for line in notes]
    if report.cause is None:
        return "\n".join([f"launch: succeeded{tries}; logs are in {short(run_dir)}", *notes])
    cause, folder = report.cause, short(run_dir)
    kind = f" ({cause.kind})" if cause.kind != report.state else ""
    lines = [f"launch: {report.state}{tries}{kind}, exit code {report.exit_code}"]
    lines += explain(cause, here(), full) + notes
    own = os.path.join(
        folder, cause.logs or f"attempt_{report.attempts - 1}", str((*cause.ranks, "")[0])
    )
    lines += _field("logs", own if cause.ranks and os.path.isdir(own) else folder, wrap=False)
    if len(cause.stacks) > 1 and not full:
        lines += _field("", f"every stack: launch report --full {shlex.quote(folder)}", wrap=False)
    return "\n".join(lines)
