"""`key=value` words in Hydra's grammar, and the sweeps that --multirun expands."""

import itertools
import math
import re
from dataclasses import dataclass
from typing import Any

from launcher.config.yamlfile import scalar
from launcher.errors import LaunchError

MAX_SWEEP = 1000
OVERRIDE = re.compile(r"(\+{0,2}|~)([\w-](?:[\w./@-]|(?<=[.+])\+)*)(?:=(.*))?", re.DOTALL)
_PLAIN = re.compile(r"[^\[\]{}()'\"\\,]*")


@dataclass(frozen=True)
class Override:
    key: str
    value: Any = None
    delete: bool = False
    plus: str = ""
    """The `+` or `++` before a key in job.args, which a Hydra app needs for a key that it lacks."""

    def __str__(self) -> str:
        return f"~{self.key}" if self.delete else f"{self.plus}{self.key}={_spelt(self.value)}"


def _spelt(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(repr(item) for item in value)}]"
    return (
        "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )


def within_a_role(key: str) -> str:
    """For roles.trainer.job.args.lr, that is job.args.lr. Any other key stays as it is."""
    return re.sub(r"^roles\.[^.]+\.", "", key)


def is_override(word: str) -> bool:
    match = OVERRIDE.fullmatch(word)
    if not match or word.startswith("-") or (not match[1] and match[3] is None):
        return False
    return within_a_role(match[2]).startswith("job.args.") or not re.search("[/@+]", match[2])


def expand(words: list[str], multirun: bool) -> list[list[Override]]:
    """One list of overrides for each job: a single one, unless this is a sweep."""
    choices = [_parse(word, multirun) for word in words]
    if math.prod(map(len, choices)) > MAX_SWEEP:
        raise LaunchError(f"this sweep has more than the limit of {MAX_SWEEP} jobs. Split it.")
    return [list(job) for job in itertools.product(*choices)]


def _parse(word: str, multirun: bool) -> list[Override]:
    match = OVERRIDE.fullmatch(word)
    if not match or (match[3] is None and match[1] != "~") or "\0" in word:
        raise LaunchError(f"cannot read the override {word!r}. Write KEY=VALUE.")
    mark, key, raw = match.groups()
    if mark == "~":
        return [Override(key, delete=True)]
    if multirun and re.match(r"\s*((tag|int|float)\([^(]*)*(interval|glob)\(", raw):
        raise LaunchError(
            f"{word} has no list of values to sweep over. Write a,b or range(START,STOP,STEP). "
            "For a sweeper that draws values, run the app with hydra/launcher=launch."
        )
    found = _values(raw, key)
    if len(found) != 1 and not multirun:
        if within_a_role(key).startswith("job.args."):
            raise LaunchError(
                f"{word} has several values. Add --multirun to sweep over them, or quote them to "
                f"pass them as one: \"{key}='{raw}'\"."
            )
        found = [raw]
    if not found:
        raise LaunchError(f"{word} sweeps over nothing. Give it at least one value.")
    plus = mark if within_a_role(key).startswith("job.args.") else ""
    return [Override(key, value, plus=plus) for value in found]


def _values(raw: str, key: str) -> list[Any]:
    # Hydra's grammar would turn 1.10 into 1.1 and True into true on the way to a script.
    inner = raw[1:-1] if raw.startswith("[") and raw.endswith("]") else raw
    if all(_PLAIN.fullmatch(part) for part in inner.split(",")):
        if inner is raw:
            return [scalar(part, key) if part else "" for part in raw.split(",")]
        return [[scalar(part.strip()) for part in inner.split(",") if part.strip()]]

    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.core.override_parser.types import Override as Parsed
    from hydra.errors import HydraException

    try:
        parsed = OverridesParser.create().parse_overrides([f"key={raw}"])[0]
        if not parsed.is_sweep_override():
            return [parsed.value()]
        sweep = itertools.islice(parsed.sweep_iterator(), MAX_SWEEP + 1)
        return [Parsed._convert_value(value) for value in sweep]
    except (HydraException, RecursionError):
        return [raw]  # not Hydra's syntax, so it is text, like `[${rank}]: ` or `[::1]:29500`
