"""Read a YAML file without YAML 1.1's guesses, and remember the line of each key.

`no`, `1:30:00`, `2:4`, `010` and `1.10` stay the text that was typed. Only the schema knows
whether that is a flag, a time, a range or a version, so only the schema converts it.
"""

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from launcher.errors import LaunchError

MAX_BYTES = 1024 * 1024
MAX_VALUES = 20_000
MAX_DEPTH = 32
_INVISIBLE = {"\t": "a tab", "\xa0": "a no-break space", "\u200b": "a zero-width space"}


@dataclass
class Document:
    data: dict[str, Any]
    text: str = ""
    origins: dict[str, str] = field(default_factory=dict)  # dotted key -> "file:line"


def scalar(word: str, key: str = "") -> Any:
    """Give unquoted text a type only where printing it again gives the same text. The value of an
    argument is a boolean in any case of letters, since it decides whether there is a flag."""
    if re.fullmatch(r"((roles\.[^.]+\.)?job\.)?args\..*[^\]]", key) and word.lower() in (
        "true",
        "false",
    ):
        word = word.lower()
    if word in ("", "~", "null", "Null", "NULL"):
        return None
    if word in ("true", "false"):
        return word == "true"
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", word):
        return int(word)
    if re.fullmatch(r"-?[0-9]+\.[0-9]+", word) and repr(float(word)) == word:
        return float(word)
    return word


def read(path: Path) -> Document:
    text = decode(path)
    try:
        _check_depth(path, text)
        root = yaml.compose(text, Loader=_loader())
    except yaml.YAMLError as error:
        raise LaunchError(_explain(path, text, error)) from None
    reader = _Reader(path)
    data = None if root is None else reader.convert(root, "", 0)
    if not isinstance(data, dict | None):
        raise LaunchError(
            f"{path}:1: a config is a mapping of `key: value` lines, with a space after each colon."
        )
    return Document(data or {}, text, reader.origins)


def _loader() -> Any:
    return getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def decode(path: Path) -> str:
    """The text of a small file, whatever its byte order mark and its line endings."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise LaunchError(f"{path} is larger than the limit of 1 MiB. Is it really a config?")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return re.sub(r"\r\n?", "\n", raw.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise LaunchError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from None


def _check_depth(path: Path, text: str) -> None:
    # libyaml's composer recurses in C, so deep nesting has to be refused before it runs.
    depth = 0
    for event in yaml.parse(text, Loader=_loader()):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise LaunchError(f"{path}: nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _explain(path: Path, text: str, error: yaml.YAMLError) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return f"{path}: it holds a control character. Save the file as plain UTF-8 text."
    line = [*text.split("\n"), ""][mark.line]
    problem = f"{getattr(error, 'problem', error)}"
    if "another document" in problem:
        problem = "a second document starts here; keep one job in a file"
    if line.startswith("```"):
        problem = "this is a Markdown fence; remove the lines of backticks"
    for character, name in _INVISIBLE.items():
        if character in line:
            problem = f"this line has {name}; YAML takes plain spaces"
    return f"{path}:{mark.line + 1}: not valid YAML: {problem}."


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.origins: dict[str, str] = {}
        self.values = 0
        self.size = 0

    def at(self, node: yaml.Node) -> str:
        return f"{self.path}:{node.start_mark.line + 1}"

    def convert(self, node: yaml.Node, key: str, depth: int) -> Any:
        self.values += 1
        self.size += len(node.value)
        if self.values > MAX_VALUES or self.size > 2 * MAX_BYTES or depth > MAX_DEPTH:
            raise LaunchError(
                f"{self.at(node)}: with its aliases expanded, this config is past the limit of "
                f"{MAX_VALUES:,} values, 2 MiB or {MAX_DEPTH} levels. Use fewer aliases."
            )
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, f"{key}[]", depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, key, depth)
        if "\0" in node.value:
            raise LaunchError(f"{self.at(node)}: a value cannot hold a NUL character. Remove it.")
        if getattr(node, "style", None):
            return node.value
        if re.fullmatch("[\u201c\u2018].*[\u201d\u2019]", node.value):
            raise LaunchError(f"{self.at(node)}: these are curly quotes. Use straight ones.")
        if found := re.search("(?:^-?|:)([\xa0\u200b])", node.value):  # where YAML needs a space
            raise LaunchError(
                f"{self.at(node)}: this has {_INVISIBLE[found[1]]}. Use plain spaces."
            )
        return scalar(node.value, key)

    def mapping(self, node: yaml.MappingNode, prefix: str, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name, where = name_node.value, self.at(name_node)
            if not isinstance(name, str):
                raise LaunchError(f"{where}: a key must be a plain word.")
            for character, description in _INVISIBLE.items():
                if character in name:
                    raise LaunchError(f"{where}: this key has {description}. Use plain spaces.")
            if name in own:
                raise LaunchError(f"{where}: {name} is given twice here. Keep one of them.")
            if name == "<<":
                merged = self.convert(value_node, prefix, depth + 1)
                for part in merged if isinstance(merged, list) else [merged]:
                    if not isinstance(part, dict):
                        raise LaunchError(f"{where}: << takes a mapping, or a list of them.")
                    inherited = part | inherited
                continue
            key = f"{prefix}.{name}" if prefix else name
            self.origins[key] = where
            own[name] = self.convert(value_node, key, depth + 1)
        return inherited | own
