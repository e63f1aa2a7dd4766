"""Keep the values of secret-looking variables out of files that people attach to bug reports."""

import dataclasses
import os
import re
from typing import Any

from launcher.model.schema import Config
from launcher.model.values import REDACTED

_SURELY = re.compile(
    r"(?i:(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|DSN|WEBHOOK([_-]URL)?|"
    r"(API|ACCESS|SECRET|PRIVATE|AUTH|LICENSE|SIGNING|ENCRYPTION|WANDB)[_.-]?KEY([_-]ID)?)$)|"
    r"(^|_)(PASS|AUTH)$"
)
_OF_A_TOKENIZER = re.compile(
    r"(^|[_.-])(eos|bos|pad|unk|sep|cls|mask|stop|start|end|special|image|placeholder|per)_token$",
    re.I,
)
_PERHAPS = re.compile(r"(^|[_.-])(KEY|TOKEN|SECRETS?|PASSWORD|PASS|AUTH|WEBHOOK)($|[_.-])", re.I)
_RANDOM = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}", re.I)
_A_SWITCH = re.compile(r"\d?|true|false|none|yes|no|on|off", re.I)
_A_WORD = re.compile(r"[A-Z]?[a-z]{1,12}|[A-Z]{1,12}|[A-Z][a-z]+[A-Z][a-z]+")
_URL_PASSWORD = re.compile(r"(?<=://)([^/:@\s]{0,200}):[^/@\s]{1,200}@")


def _is_secret(name: str, value: object) -> bool:
    if not isinstance(value, str) or _A_SWITCH.fullmatch(value):
        return False
    if _SURELY.search(name) and not _OF_A_TOKENIZER.search(name):
        is_secret = True
    else:  # such as label_key, which its value tells from a key to something
        has_digits = name.isupper() and len(value) >= 8 and re.search(r"\d", value)
        is_secret = bool(_PERHAPS.search(name) and (has_digits or _RANDOM.search(value)))
    return is_secret and not (value.startswith("/") and os.path.exists(value))


class Redactor:
    def __init__(self, config: Config | None = None, code_prefix: str = "") -> None:
        """`code_prefix` is taken out too, which turns a node's paths into the client's."""
        config, self.code_prefix = config or Config(), code_prefix
        given = [*config.job.env.items(), *config.job.args.items()]
        given += [each for section in config.listeners.values() for each in section.items()]
        self.named = {(name, str(value)) for name, value in given if _is_secret(name, value)}
        """These are taken out where they stand under their own name."""
        inherited = [each for each in os.environ.items() if _is_secret(*each)]
        self.names = {
            value: name
            for name, value in (*sorted(self.named), *inherited)
            if len(value) >= 8 and not _A_WORD.fullmatch(value)
        }
        """These are taken out of any text. The rest could be a part of something innocent."""
        longest_first = sorted(self.names, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def _word(self, before: object, word: object) -> Any:
        """Of a command or of a list of overrides."""
        for name, value in self.named if isinstance(word, str) else ():
            if word == value and before in (name, f"--{name}"):
                return REDACTED
            if re.fullmatch(
                rf"(--|.*\.)?{re.escape(name)}=(?P<q>'?){re.escape(value)}(?P=q)", str(word)
            ):
                return f"{str(word).partition('=')[0]}={REDACTED}"
        return self(word)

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
            return type(value)(map(self._word, (None, *value), value))
        if isinstance(value, dict):
            return {
                key: REDACTED if isinstance(item, str) and (key, item) in self.named else self(item)
                for key, item in value.items()
            }
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.replace(value, **{k: self(v) for k, v in vars(value).items()})
        return value
