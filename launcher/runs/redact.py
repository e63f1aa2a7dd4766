"""Keep the values of secret-looking variables out of files that people attach to bug reports."""

import dataclasses
import os
import re
from typing import Any

from launcher.model.schema import Config

_SECRET_NAME = re.compile(
    r"(^|[_-])(TOKEN|SECRETS?|PASSWORD|PASSWD|PASS|PASSPHRASE|CREDENTIALS?|APIKEY|AUTH|DSN|"
    r"WEBHOOK)($|[_-])|(TOKEN|SECRET|PASSWORD|[_-]KEY|[_-]KEY_ID)$",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"(?<=://)([^/:@\s]{0,200}):[^/@\s]{1,200}@")
REDACTED = "<redacted>"


class Redactor:
    def __init__(self, config: Config | None = None, code_prefix: str = "") -> None:
        """`code_prefix` is taken out too, which turns a node's paths into the client's."""
        config, self.code_prefix = config or Config(), code_prefix
        given = [*os.environ.items(), *config.job.env.items(), *config.job.args.items()]
        given += [each for section in config.listeners.values() for each in section.items()]
        # Short values would match innocent text, and a path only says where the secret is.
        self.names = {
            value: name
            for name, value in reversed(given)
            if isinstance(value, str) and len(value) >= 8 and _SECRET_NAME.search(name)
            if not value.startswith("/") or not os.path.exists(value)
        }
        self.short = {
            (name, value)
            for name, value in config.job.env.items()
            if value and _SECRET_NAME.search(name) and not re.fullmatch(r"\d|true|false|/.*", value)
        }
        longest_first = sorted(self.names, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def text(self, text: str) -> str:
        if self.code_prefix:
            text = text.replace(self.code_prefix, "")
        if self.names:
            text = self.pattern.sub(REDACTED, text)
        return _URL_PASSWORD.sub(rf"\1:{REDACTED}@", text) if "@" in text else text

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, int | float | None):
            return value
        if isinstance(value, list | tuple):
            return type(value)(self(item) for item in value)
        if isinstance(value, dict):
            return {
                key: REDACTED if isinstance(item, str) and (key, item) in self.short else self(item)
                for key, item in value.items()
            }
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.replace(value, **{k: self(v) for k, v in vars(value).items()})
        return value
