"""Ask a running job where its ranks are."""

import secrets
import time
from collections.abc import Callable

from launcher.model import records
from launcher.model.evidence import Cause
from launcher.runs.directory import RunDir


def request_dump(run: RunDir, is_over: Callable[[], object]) -> tuple[int, Cause] | None:
    """The attempt and what its ranks are doing, or None if no answer comes."""
    offset, token = run.read_events()[1], secrets.token_hex(4)
    request, deadline = run.request("dump", id=token), time.monotonic() + 60
    while time.monotonic() < deadline and not is_over():
        events, offset = run.read_events(offset)
        for event in events:
            if event["event"] == "dumped" and event["id"] == token:
                return event["attempt"], records.load(Cause, event["cause"])
        time.sleep(0.05)
    request.unlink(missing_ok=True)
    return None
