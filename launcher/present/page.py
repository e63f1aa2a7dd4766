"""A report as one self-contained web page."""

import json
import shlex
from pathlib import Path
from typing import Any

from rich.text import Text

from launcher.diagnosis import render
from launcher.model import records
from launcher.model.events import AttemptStarted
from launcher.model.evidence import RankEvidence
from launcher.model.findings import JobFinding
from launcher.model.plan import attempt_folder
from launcher.model.report import RankResult, Report
from launcher.present import pictures
from launcher.runs import account
from launcher.runs.directory import STREAMS, RunDir
from launcher.runs.files import read_json
from launcher.runs.log import Log
from launcher.runs.redact import Redactor
from launcher.worker.ranges import named


def _tail(log: Log, size: int) -> str:
    text = log.tail(size).decode(errors="replace")
    return text.partition("\n")[2] or text if log.stat()[0] > size else text


def _coloured(text: str) -> list[tuple[str, str]]:
    """Runs of text, each with the CSS that its terminal codes ask for."""
    if "\x1b" not in text:
        return [(text, "")] if text else []
    styled, runs, at = Text.from_ansi(text.replace("\r\n", "\n")), [], 0
    for span in styled.spans:
        css = "" if isinstance(span.style, str) else span.style.get_html_style()
        runs += [(styled.plain[at : span.start], ""), (styled.plain[span.start : span.end], css)]
        at = span.end
    return [run for run in (*runs, (styled.plain[at:], "")) if run[0]]


def _about(run: RunDir, folder: str) -> dict[str, str]:
    """The command, the date and the duration, as far as the run directory has them."""
    about = {}
    if ranks := (read_json(run.path / folder / "plan.json") or {}).get("ranks"):
        about["command"] = shlex.join(ranks[0]["command"])
    events = run.read_events()[0]
    started = next((each.time for each in events if isinstance(each, AttemptStarted)), None)
    if moment := started or run.info().get("created"):
        about["started"] = render.date(moment)
    if started:
        about["duration"] = render.duration(events[-1].time - started)
    return about


def _timeline(run: RunDir) -> list[dict[str, Any]]:
    def title(span: account.Span) -> str:
        took = render.duration(span.end - span.start)
        return f"{span.phase} for {took}, from {render.date(span.start)}"

    spans = account.timeline(run.read_events()[0], run.info())
    return [records.dump(span) | {"title": title(span)} for span in spans]


def _finding(found: JobFinding) -> dict[str, str]:
    return {
        "found": render.finding_in_short(found),
        "what": found.summary,
        "where": render.place(found.location, "") if found.location else "",
        "try": found.advice,
    }


def build(run: RunDir, report: Report) -> str:
    cause, last = report.cause, attempt_folder(max(report.attempts - 1, 0))
    folder = (cause and cause.logs) or next((rank.logs for rank in report.ranks), "") or last
    stored = read_json(run.path / folder / "evidence.json") or {"ranks": []}
    culprits = set(cause.ranks[:16] if cause else ())
    usual = max(256, min(8192, 2_000_000 // (len(report.ranks) or 1)))
    redact = Redactor()

    def log(rank: RankResult, name: str) -> list[tuple[str, str]]:
        own = rank.logs or last
        size = 16384 if rank.rank in culprits and own == folder else usual
        return _coloured(redact.text(_tail(run.open_log(f"{own}/{rank.rank}/{name}"), size)))

    role = {"role": render.gang_of(cause)} if cause and cause.role else {}
    data = records.dump(report) | {
        "about": role | _about(run, folder),
        "timeline": _timeline(run),
        "slow": [render.straggler(each, "") for each in report.stragglers],
        "found": [_finding(each) for each in report.findings],
        "step_texts": [render.step_time(each) for each in report.step_times],
        "spent": render.time_spent(report) if report.time else "",
        "pictures": pictures.draw([records.load(RankEvidence, rank) for rank in stored["ranks"]]),
        "logs": [{name: log(rank, name) for name in STREAMS.values()} for rank in report.ranks],
    }
    if report.cause:
        for part in ("waiting", "places", "stacks"):
            for group in data["cause"][part]:
                group["label"] = named(group["ranks"])
    # With every < escaped, no text can end the script element that holds it.
    payload = json.dumps(data).replace("<", "\\u003c")
    return Path(__file__).with_name("page.html").read_text().replace("/*DATA*/", payload, 1)
