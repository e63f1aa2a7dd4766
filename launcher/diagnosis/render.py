"""A verdict as text."""

import os
import re
import shlex
import textwrap

from launcher.model.evidence import Cause
from launcher.model.report import Report
from launcher.worker.ranges import compress, named

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_WIDTH = 100


def here() -> str:
    """The working directory, or nothing if it has been removed."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def short(path: str | os.PathLike[str]) -> str:
    return os.fspath(path).removeprefix(here() + os.sep) if here() else os.fspath(path)


def _field(name: str, text: str, wrap: bool = True) -> list[str]:
    text = text if len(text) < 500 else f"{text[:500]}..."
    parts = textwrap.wrap(text, _WIDTH - 11, break_long_words=False, break_on_hyphens=False)
    lines = parts if wrap else [text]
    return [f"  {name if index == 0 else '':<9}{line}" for index, line in enumerate(lines)]


def explain(cause: Cause, cwd: str, full: bool = False, stacks: int = 1) -> list[str]:
    """Everything after the headline, with files relative to `cwd`. Unless `full`, it fits on one
    screen."""
    lines = _field("what", cause.summary)
    if place := cause.location:
        function = f", in {place.function}" if place.function else ""
        file = place.file.removeprefix(cwd + os.sep) if cwd else place.file
        lines += _field("where", f"{file}:{place.line}{function}", wrap=False)
        if cause.source:
            lines += _field("", f"  {cause.source}", wrap=False)
    if cause.hosts:
        more = f" and {len(cause.hosts) - 4} more" if len(cause.hosts) > 4 else ""
        lines += _field("host", ", ".join(cause.hosts[:4]) + more)
    waiting = cause.waiting if full else cause.waiting[:3]
    for index, group in enumerate(waiting):
        lines += _field("" if index else "waiting", f"{named(group.ranks)} {group.text}")
    if len(waiting) < len(cause.waiting):
        rest = [rank for group in cause.waiting[3:] for rank in group.ranks]
        lines += _field("", f"and ranks {compress(rest)}")
    blamed = set(cause.ranks)
    own = [group for group in cause.stacks if stacks > 1 or not blamed.isdisjoint(group.ranks)]
    for group in cause.stacks if full else own[:stacks]:
        text = group.text.replace(f'File "{cwd}{os.sep}', 'File "') if cwd else group.text
        stack = text.split("\n")
        if not full and len(stack) > 8:
            stack = ["  ...", *stack[-7:]]
        lines += _field("stack", named(group.ranks))
        lines += [f"{'':<11}{line if full else line[:200]}" for line in stack]
    if cause.advice:
        lines += _field("try", cause.advice)
    return [_CONTROL.sub("?", line) for line in lines]


def verdict(report: Report, run_dir: str | os.PathLike[str], full: bool = False) -> str:
    tries = f" after {report.attempts} attempts" if report.attempts > 1 else ""
    notes = [line for note in report.notes for line in _field("note", note)]
    if report.cause is None:
        return "\n".join([f"launch: succeeded{tries}; logs are in {short(run_dir)}", *notes])
    cause, folder = report.cause, short(run_dir)
    kind = f" ({cause.kind})" if cause.kind != report.state else ""
    lines = [f"launch: {report.state}{tries}{kind}, exit code {report.exit_code}"]
    lines += explain(cause, here(), full) + notes
    own = os.path.join(folder, f"attempt_{report.attempts - 1}", str((*cause.ranks, "")[0]))
    lines += _field("logs", own if cause.ranks and os.path.isdir(own) else folder, wrap=False)
    if len(cause.stacks) > 1 and not full:
        lines += _field("", f"every stack: launch report --full {shlex.quote(folder)}", wrap=False)
    return "\n".join(lines)
