"""notify.webhook: post what a job's owner would want to be woken for."""

import json
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from launcher.hookspecs import Config, LaunchError, Listener, Provider, hookimpl, option

_PATIENCE = 4  # a job that has ended waits five seconds for its listeners
_LONGEST_TEXT = 1900  # Discord takes 2,000 characters
_TOPICS = {
    "stall": "stalls",
    "stall_ended": "stalls",
    "straggler": "stragglers",
    "straggler_ended": "stragglers",
    "finding": "findings",
    "finding_withdrawn": "findings",
    "attempt_ended": "restarts",
    "gang_failed": "restarts",
    "node_excluded": "restarts",
    "finished": "ending",
}


@dataclass(frozen=True)
class Options:
    webhook: str | None = option(None, "A URL to post the job's news to, as JSON.")
    events: list[Literal["stalls", "stragglers", "findings", "restarts", "ending"]] = option(
        ["stalls", "stragglers", "findings", "restarts", "ending"], "Which news to post."
    )


def _text(event: Mapping[str, Any]) -> str | None:
    """None for an event that is no news, such as the end of an attempt that no other follows."""
    if event["event"] != "finished":
        return event.get("message")
    cause = f": {event['cause']['summary']}" if event["cause"] else ""
    return f"{event['state']}{cause}\nlogs are in {event['run_dir']}"


class Notify(Listener):
    name = "notify"
    summary = "Posts stalls, stragglers, findings, restarts and the ending to notify.webhook."
    options = Options

    def check(self, config: Config) -> None:
        if url := self.settings(config).webhook:
            try:
                parts = urllib.parse.urlsplit(url)
                is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            except ValueError:
                is_valid = False
            if not is_valid or "@" in parts.netloc or not url.isascii() or len(url.split()) > 1:
                raise LaunchError(
                    "notify.webhook is not a plain URL. Write it like https://host/path, with no "
                    "spaces and no user name."
                )

    def hear(self, config: Config, event: Mapping[str, Any]) -> None:
        options = self.settings(config)
        if options.webhook and _TOPICS.get(event["event"]) in options.events:
            if text := _text(event):
                _post(options.webhook, event, f"{event['run_id']}: {text}"[:_LONGEST_TEXT])


def _post(url: str, event: Mapping[str, Any], text: str) -> None:
    import http.client
    import urllib.request

    # Each service ignores the other's keys, so we need not guess which is behind the URL. A job's
    # own output must not call everyone, as <!channel> does in Slack and @everyone in Discord.
    for_slack = {"text": text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")}
    for_discord = {"content": text, "allowed_mentions": {"parse": []}}
    body = json.dumps({"format": 1, **event, **for_slack, **for_discord}).encode()
    headers = {"Content-Type": "application/json", "User-Agent": "launch"}
    try:
        urllib.request.urlopen(
            urllib.request.Request(url, body, headers), timeout=_PATIENCE
        ).close()
    except (OSError, http.client.HTTPException) as error:
        host = urllib.parse.urlsplit(url).hostname  # the rest of it is a secret
        raise LaunchError(f"cannot post to {host}: {getattr(error, 'reason', error)}") from None


@hookimpl
def launch_providers() -> list[Provider]:
    return [Notify()]
