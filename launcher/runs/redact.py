"""Keep secrets out of files that people attach to bug reports.

A secret is a value that stands under a secret-looking name somewhere in the config, or in the
environment; or one that has a token's well-known shape. The first half of this file finds them,
and `Redactor` takes them out.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from launcher.model.schema import GROUPS, Config
from launcher.model.values import REDACTED

_Named = tuple[str, str]
"""A name, and the value under it."""

# What names and values say about themselves.
_SURELY = re.compile(
    r"(?i:(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|DSN|WEBHOOK([_-]URL)?|"
    r"(API|ACCESS|SECRET|PRIVATE|AUTH|LICENSE|SIGNING|ENCRYPTION|WANDB)[_.-]?KEY([_-]ID)?)$)|"
    r"(^|_)(PASS|AUTH)$"
)
_OF_A_TOKENIZER = re.compile(
    r"(^|[_.-])(eos|bos|sos|eot|eod|pad|unk|sep|cls|mask|stop|start|end|special|image|placeholder|"
    r"per|max|min|num|first|last|next)[_-]token$",
    re.I,
)
_PERHAPS = re.compile(r"(^|[_.-])(KEY|TOKEN|SECRETS?|PASSWORD|PASS|AUTH|WEBHOOK)($|[_.-])", re.I)
_TAKES_NO_VALUE = re.compile(r"(use|no|with|without|ask|skip)[_-]", re.I)
_RANDOM = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}", re.I)
_A_SWITCH = re.compile(r"\d?|true|false|none|yes|no|on|off", re.I)
_A_WORD = re.compile(r"[A-Z]?[a-z]{1,12}|[A-Z]{1,12}|[A-Z][a-z]+[A-Z][a-z]+")
_A_PATH = re.compile(r"(~|\.{0,2})/.*|[\w./-]+\.(json|ya?ml|toml|txt|pem|key|env|py|sh)")
_BASE64 = re.compile(r"(?=.*[A-Z])(?=.*\d)[A-Za-z\d+/=]{20,}")
_URL_PASSWORD = re.compile(r"(?<=://)([^/:@\s]{0,200}):(?![\0`]|\\?\$[A-Z_({])[^/@\s]{1,200}@")

# Secrets that are known by their own shape, or by what stands before them, whatever their name.
_A_TOKEN = re.compile(
    r"""
    (?:(?<![A-Za-z\d])|(?<=\\[nt]))
    (?: hf_(?=[a-z]*[A-Z\d])[A-Za-z\d]{20,}                     # Hugging Face
      | sk-(?=[\w-]{0,200}?(?=[a-z]{0,15}[A-Z\d])[A-Za-z\d]{16})[\w-]{20,}  # OpenAI, Anthropic
      | gh[pousr]_[A-Za-z\d]{20,} | github_pat_\w{20,} | glpat-[\w-]{20,}
      | wandb_v1_\w{20,} | nvapi-[\w-]{20,} | pypi-AgE[\w-]{20,} | dapi[a-f\d]{32}
      | (?:AKIA|ASIA)[A-Z\d]{16}(?![A-Za-z\d])                   # AWS
      | AIza[\w-]{35} | ya29\.[\w-]{20,}                         # Google
      | xox[abeprs]-[\w-]{20,}                                   # Slack
      | eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}                 # a JSON web token
    )
    | -----BEGIN[ A-Z]{1,20}PRIVATE[ ]KEY-----[^-]{20,}-----END[ A-Z]{1,20}PRIVATE[ ]KEY-----
    """,
    re.VERBOSE,
)
_SHORTEST_WITH_A_TOKEN = 18
_AFTER_A_CUE = re.compile(
    r"""
    ( (?i:authorization["']?:[ ]*["']?(?:bearer|basic|token)[ ]+)
    | (?i:x-api-key|private-token):[ ]*
    | wandb["',\s]+login["',\s]+(?:--(?:relogin|verify|cloud|host=\S+)["',\s]+)*(?=[\w-]*\d)
    | wandb\.login\(key=["']
    | (?:docker|podman)[ ]login[ ][^\n;&|]{0,200}?(?<=[ ])-p[ ]+["']?
    | curl[ ][^\n;&|]{0,200}?(?<=[ ])(?:-u|--user)[ ]+["']?[\w.@-]+:
    | hooks\.slack\.com/services/ | discord(?:app)?\.com/api/webhooks/
    )
    \w[\w.+/=~-]{7,}
    """,
    re.VERBOSE,
)

# How a command, a shell line and a source file put a value under a name.
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)")
_ASSIGNMENT = re.compile(r"(?:--?|\+{0,2})([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)
_NAME_IN_A_LINE = re.compile(
    r"""(?<![^\s;&|("'`?=])(?P<mark>--?|\+{0,2})(?P<name>[A-Za-z_][\w.-]{0,200})"""
    r"(?P<joint>=|(?:[ \t]|\\\n)+)"
)
_VALUE_IN_A_LINE = re.compile(
    r"""'(?P<literal>[^']*)'|"(?P<quoted>(?:[^"\\]|\\.)*)"|(?P<bare>[^\s;&|<>()'"]+)"""
)
_EXPANSION = re.compile(r"(?<!\\)(`|\$([\w({@*]|$))")
_REFERENCE = re.compile(r"\$[A-Z_][A-Z\d_]*|\$[a-z_]+|\$[({].*[)}]|\0.*")
_HINTS_AT_A_SECRET = re.compile("key|token|secret|pass|auth|credential|dsn|webhook", re.I)
_IN_SOURCE = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,200})["']?[ \t]*[:=][ \t]*["']?(?=(?P<value>[\w+/=.-]+))"""
)


def _is_a_path(value: str) -> bool:
    """It may exist only on a node. A key in base64 can start with a slash too."""
    if not _A_PATH.fullmatch(value):
        return False
    return not _BASE64.fullmatch(value) or os.path.exists(value)


def _is_secret(name: str, value: str) -> bool:
    if _A_TOKEN.fullmatch(value):
        return True
    if _A_SWITCH.fullmatch(value) or _OF_A_TOKENIZER.search(name):
        return False
    if _SURELY.search(name):
        return not _is_a_path(value)
    if _PERHAPS.search(name):  # such as label_key, which its value tells from a key to something
        has_digits = name.isupper() and len(value) >= 8 and re.search(r"\d", value)
        return bool(has_digits or _RANDOM.search(value)) and not _is_a_path(value)
    return False


def _is_value_of(flag: str, word: str) -> bool:
    return not word.startswith("-") and not _TAKES_NO_VALUE.match(flag)


def _in_a_line(line: str) -> Iterator[_Named]:
    """`NAME=VALUE`, `--name=VALUE` and `--name VALUE`, where a shell would not expand the value."""
    for found in _NAME_IN_A_LINE.finditer(line):
        name, is_a_flag = found["name"], found["mark"].startswith("-")
        written = _VALUE_IN_A_LINE.match(line, found.end())
        if not written:
            continue
        value = written["literal"] or written["quoted"] or written["bare"] or ""
        if found["joint"] != "=" and not (is_a_flag and _is_value_of(name, value)):
            continue
        if _REFERENCE.fullmatch(value) or (not written["literal"] and _EXPANSION.search(value)):
            continue
        if written["bare"] and not (is_a_flag or name.isupper()):
            if value.endswith(",") or line.startswith(("(", ")"), written.end()):
                continue  # a keyword argument in `python -c`
        yield name, value


def _in_words(words: Sequence[Any]) -> Iterator[_Named]:
    """Each item may be a word of a command, a shell line, or a part of a manifest."""
    flag = None
    for word in words:
        if not isinstance(word, str):
            yield from _in_a_value(word)
            flag = None
            continue
        assignment = _ASSIGNMENT.fullmatch(word)
        if flag and _is_value_of(flag[1], word) and not _REFERENCE.fullmatch(word):
            yield flag[1], word
        if assignment and not re.search(r"""[\s'"]""", word):
            # No shell reads this word, so any character can be a part of the value.
            if not _REFERENCE.fullmatch(assignment[2]):
                yield assignment[1], assignment[2]
            if "://" in word:
                yield from _in_a_line(word)
        else:
            yield from _in_a_line(word)
        flag = _FLAG.fullmatch(word)


def _in_a_value(value: Any) -> Iterator[_Named]:
    """Everything in a part of the config that stands under a name."""
    if isinstance(value, str):
        yield from _in_a_line(value)
    elif isinstance(value, list | tuple):
        yield from _in_words(value)
    elif isinstance(value, dict):
        for name, item in value.items():
            if isinstance(item, str):
                yield _name_of(name, value), item
            yield from _in_a_value(item)


def _name_of(key: object, mapping: Mapping[Any, Any]) -> str:
    """Manifests write a variable as {name: NAME, value: VALUE}."""
    if key == "value" and "name" in mapping:
        return str(mapping["name"])
    return str(key)


def _in_the_config(config: Config) -> Iterator[_Named]:
    job = config.job
    parts = [job.command, job.wrapper, job.env, job.args, config.restart.check, config.listeners]
    for group in GROUPS:
        parts.append(getattr(config, group).extra)
    for part in parts:
        yield from _in_a_value(part)
    for name, role in config.roles.items():
        yield from _in_the_config(config.of_role(name))
        yield from _in_a_value(role.ready.command)


def _after_cues(config: Config) -> Iterator[str]:
    """In a command, the cue and the secret can be separate words."""
    commands = [config.restart.check, *(role.ready.command for role in config.roles.values())]
    for program in (config.job, *config.programs):
        commands += [program.command, program.wrapper]
    for words in commands:
        for found in _AFTER_A_CUE.finditer(" ".join(words)):
            yield found[0].removeprefix(found[1])


def _under_its_name(name: str, value: str) -> re.Pattern[str]:
    """Matches that value after that name in a text, however often the text has been quoted. The
    first group is all that precedes the value."""
    name, quotes = re.escape(name), r"""['"\\]*"""
    forms = (
        rf"(?<!\w){name}{quotes}(?:=|: ?)",
        rf"""-{name}{quotes},?[\s\\]+""",
        rf"(?<!\w){name}{quotes},?\s*{quotes}value{quotes}: ?",
    )
    return re.compile(rf"((?:{'|'.join(forms)}){quotes}){re.escape(value)}(?!\w)")


def _without_keys_in_source(text: str) -> str:
    """Source files, and tracebacks that quote them, may have secrets that the config does not. Only
    values that look random count, because `token = tokens[0]` is code."""
    if _HINTS_AT_A_SECRET.search(text):  # which is far quicker
        for found in list(_IN_SOURCE.finditer(text)):
            if _RANDOM.search(found["value"]) and _is_secret(found["name"], found["value"]):
                text = text.replace(found["value"], REDACTED)
    return text


class Redactor:
    """Call it with text, or with lists, dicts and dataclasses, for a copy that has no secrets."""

    def __init__(
        self,
        config: Config | None = None,
        code_prefix: str = "",
        stand_in: Callable[[str], str] = lambda name: REDACTED,
    ) -> None:
        """`code_prefix` is taken out too, which turns a node's paths into the client's. `stand_in`
        is given a secret's name, and returns what to write in its place."""
        self.code_prefix, self.stand_in = code_prefix, stand_in
        config = config or Config()
        self.named = {each for each in _in_the_config(config) if _is_secret(*each)}
        """These are taken out where they stand under their own name."""
        inherited = [each for each in os.environ.items() if _is_secret(*each)]
        self.names: dict[str, str] = dict.fromkeys(_after_cues(config), "")
        """These are taken out of any text. The rest could be a part of something innocent."""
        # Where a value has several names, the last one counts, and a variable's is the most use.
        for name, value in (*sorted(self.named, reverse=True), *inherited):
            if len(value) >= 8 and not _A_WORD.fullmatch(value):
                self.names[value] = name
        longest_first = sorted(self.names, key=len, reverse=True)
        self.anywhere = re.compile("|".join(map(re.escape, longest_first)))
        self.after_a_name = [
            (name, _under_its_name(name, value))
            for name, value in sorted(self.named, reverse=True)
            if value not in self.names
        ]

    def text(self, text: str) -> str:
        if self.code_prefix:
            text = text.replace(self.code_prefix, "")
        if self.names:
            text = self.anywhere.sub(lambda found: self.stand_in(self.names[found[0]]), text)
        for name, pattern in self.after_a_name:
            if name in text:
                text = pattern.sub(rf"\g<1>{self.stand_in(name)}", text)
        if "@" in text:
            text = _URL_PASSWORD.sub(rf"\1:{REDACTED}@", text)
        if len(text) >= _SHORTEST_WITH_A_TOKEN:
            text = _AFTER_A_CUE.sub(rf"\1{REDACTED}", _A_TOKEN.sub(REDACTED, text))
            text = _without_keys_in_source(text)
        return text

    def _under(self, name: str, value: Any) -> Any:
        if isinstance(value, str) and (name, value) in self.named:
            return self.stand_in(self.names.get(value, name))
        return self(value)

    def _word(self, before: object, word: object) -> Any:
        """Of a command, in which a value may follow its name."""
        if isinstance(before, str):
            return self._under(before.lstrip("-"), word)
        return self(word)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, int | float | None):
            return value
        if isinstance(value, list | tuple):
            return type(value)(map(self._word, (None, *value), value))
        if isinstance(value, dict):
            return {key: self._under(_name_of(key, value), item) for key, item in value.items()}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.replace(value, **{k: self(v) for k, v in vars(value).items()})
        return value
