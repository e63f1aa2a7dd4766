"""Secrets that a stored config lacks: take them from the user's defaults, or say how to give them.

A stored config has `<redacted>` in place of a secret, or `${oc.env:NAME}` if the secret had the
name of a variable.
"""

import re
import shlex
from typing import Any

from launcher.model import values
from launcher.model.values import REDACTED

HEADER = "# format: 1\n"
"""It starts a stored config. In any other file, `${oc.env:NAME}` is what its author asked for."""
_GAP = re.compile(rf"{REDACTED}|(?<!\\)\$\{{oc\.env:\w+\}}")


def filled(stored: Any, default: Any) -> Any:
    """`stored`, with each text that lacks a secret replaced by its counterpart in `default`.

    A counterpart differs in nothing but secrets, so defaults that have been edited since change
    nothing else of the run. A text that has no counterpart stays as it is.
    """
    if isinstance(stored, str):
        if _GAP.search(stored) and _is_counterpart(stored, default):
            return default
    elif isinstance(stored, dict) and isinstance(default, dict):
        if stored.get("name") == default.get("name"):  # how a manifest tells its items apart
            return {key: filled(item, default.get(key)) for key, item in stored.items()}
    elif isinstance(stored, list):
        return _filled_list(stored, _as_list(default))
    return stored


def _is_counterpart(stored: str, default: Any) -> bool:
    if isinstance(default, bool) or not isinstance(default, str | int | float):
        return False
    pattern = ".+".join(map(re.escape, _GAP.split(stored)))
    return bool(re.fullmatch(pattern, str(default), re.DOTALL))


def _filled_list(stored: list[Any], defaults: list[Any]) -> list[Any]:
    result = []
    unused = list(zip([None, *defaults], defaults, strict=False))
    for before, item in zip([None, *stored], stored, strict=False):
        # An item that is nothing but a secret is known by the one before it, which is its flag.
        is_bare = isinstance(item, str) and _GAP.fullmatch(item)
        for default_before, default in unused:
            if is_bare and default_before != before:
                continue
            candidate = filled(item, default)
            if candidate != item:
                unused.remove((default_before, default))
                item = candidate
                break
        result.append(item)
    return result


def _as_list(default: Any) -> list[Any]:
    """A text may stand for a list of one line, or for a list of words."""
    if isinstance(default, list):
        return default
    if not isinstance(default, str):
        return []
    try:
        return [*values.words(default), default]
    except ValueError:
        return [default]


def how_to_give(key: str, stored: Any) -> str:
    """A sentence with the words to type. `stored` must be as the file has it, because its
    interpolations may resolve to other secrets."""
    if stored == REDACTED:
        return f"Give it again, as {key}=VALUE, or put it in your defaults.yaml."
    if key == "job.command" and isinstance(stored, list) and "${" not in repr(stored):
        words = ["--", *map(str, stored)]  # which are not interpolated
    else:
        words = [f"{key}={_as_an_override(stored)}"]
    typed = shlex.join(word.replace(REDACTED, "VALUE") for word in words)
    return f"Give it again by adding this to your command, with the secret for VALUE:\n  {typed}"


def _as_an_override(value: Any) -> str:
    """In Hydra's grammar."""
    if isinstance(value, list):
        return f"[{', '.join(map(_as_an_override, value))}]"
    if isinstance(value, dict):
        items = (f"{name}: {_as_an_override(item)}" for name, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, str):
        # Only backslashes that come before a quote are special.
        escaped = re.sub(r'(\\*)("|\Z)', lambda found: found[1] * 2 + found[2], value)
        return '"' + escaped.replace('"', '\\"') + '"'
    if value is None:
        return "null"
    return values.text(value)
