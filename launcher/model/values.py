"""Parsers for the small languages in config values. Each raises ValueError saying what it takes."""

import ipaddress
import math
import re
import shlex
import signal
from collections.abc import Iterable
from typing import Annotated, Any

from launcher.errors import suggest

MAX_WORLD_SIZE = 262_144
MAX_PROCESSES_PER_NODE = 4096

# What differs by rank or attempt cannot be resolved with the rest of the config. It is carried as
# NUL name NUL: no argument or variable can hold a NUL, so no text of the user's looks like one.
PLACEHOLDERS = (
    "rank", "local_rank", "node_rank", "world_size", "attempt", "run_dir", "run_id", "replica",
)  # fmt: skip
REDACTED = "<redacted>"
"""Stands for a secret in a stored file."""
PLACEHOLDER = re.compile(r"\0([\w:.-]+)\0")

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_AMOUNT = r"(\d+(?:\.\d+)?) ?(ms|min|s|m|h|d)"
_STREAMS = {"none": 0, "stdout": 1, "stderr": 2, "all": 3, "0": 0, "1": 1, "2": 2, "3": 3}
_STREAMS |= {"false": 0, "no": 0, "off": 0, "true": 3, "yes": 3, "on": 3, "both": 3}


def placeholder(name: str) -> str:
    return f"\0{name}\0"


def fill(template: str, values: dict[str, Any]) -> str:
    if "\0" not in template:
        return template
    return PLACEHOLDER.sub(lambda match: str(values[match[1]]), template)


def fill_words(words: Iterable[str], values: dict[str, Any]) -> tuple[str, ...]:
    """A word with an `each:` placeholder is repeated for each item of that one's list."""
    filled = []
    for word in words:
        name = next((n for n in PLACEHOLDER.findall(word) if n.startswith("each:")), None)
        if name is None:
            filled.append(fill(word, values))
        else:
            filled += [fill(word, values | {name: item}) for item in values[name].split(",")]
    return tuple(filled)


def text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise ValueError("It takes one value, not a list or a mapping; quote it if it is text.")
    return str(value)


def boolean(value: Any) -> bool:
    word = text(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(suggest(word, ["true", "false"]))
    return word in ("true", "yes", "on", "1")


def integer(value: Any, low: int = 0, high: int = 2**31 - 1) -> int:
    word = text(value).strip()
    if not re.fullmatch(r"[-+]?[0-9]{1,30}", word) or not low <= int(word) <= high:
        sweep = " To sweep over several, add --multirun." if "," in word else ""
        raise ValueError(f"It takes a whole number from {low} to {high:,}.{sweep}")
    return int(word)


def duration(value: Any) -> float:
    word = text(value).strip().lower()
    if re.fullmatch(r"\d+:\d\d", word):
        raise ValueError("That could be minutes or hours. Write it like 90s, 90m or 1:30:00.")
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", word):
        days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        total = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    elif re.fullmatch(f"(?:{_AMOUNT} ?)+", word):
        total = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, word))
    else:
        try:
            total = float(word)
        except ValueError:
            total = -1
    if total < 0 or not math.isfinite(total):
        raise ValueError("It takes seconds, or a time like 90s, 10m, 2h or 1:30:00.")
    return total


def limit(value: Any) -> float | None:
    """A duration that can be switched off."""
    if value is None or text(value).lower() in ("off", "no", "false", "none", "never"):
        return None
    return duration(value) or None


def size(value: Any) -> int | None:
    """In bytes. It can be switched off."""
    if value is None or text(value).lower() in ("off", "no", "false", "none", "0"):
        return None
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text(value).strip().lower())
    if not found:
        raise ValueError("It takes bytes, or a size like 500kB, 100MB or 2GiB.")
    power = " kmgt".index(found[2] or " ")
    total = int(float(found[1]) * (1024 if found[3] else 1000) ** power)
    if total < 1000:
        raise ValueError("That is less than 1 kB. Give it a unit, as in 100MB.")
    return total


def byte_count(value: Any) -> int | None:
    """As `size`, but 0 means none."""
    return 0 if value is not None and text(value) == "0" else size(value)


def node_range(value: Any) -> str:
    parts = text(value).split(":")
    counts = [integer(part, 1, MAX_WORLD_SIZE) for part in parts]
    if len(counts) > 2 or counts[0] > counts[-1]:
        raise ValueError("It takes a number of nodes, or MIN:MAX with MIN at most MAX.")
    return ":".join(str(count) for count in sorted(set(counts)))


def process_count(value: Any) -> int | str:
    if text(value).lower() == "auto":
        return "auto"
    try:
        return integer(value, 1, MAX_PROCESSES_PER_NODE)
    except ValueError as error:
        raise ValueError(f"{error} It also takes auto.") from None


def words(value: Any) -> list[str]:
    """A list, or one string that is split as a shell would, without any expansion."""
    if isinstance(value, list):
        return [text(item) for item in value]
    try:
        return [] if value is None else shlex.split(text(value))
    except ValueError as error:
        raise ValueError(f"{error}. Give a list of words instead.") from None


def signal_name(value: Any) -> str:
    name = text(value).strip().upper().removeprefix("SIG")
    known = ["TERM", "INT", "HUP", "QUIT", "USR1", "USR2"]
    name = {str(int(signal.Signals[f"SIG{each}"])): each for each in known}.get(name, name)
    if name not in known:
        raise ValueError(f"Choose from: {', '.join(known)}.")
    return name


def routes(value: Any) -> list[tuple[range, int]]:
    """`all`, `2`, or `0:1,1-3:stderr,*:none`, as (ranks, streams) with 1 stdout and 2 stderr."""
    if isinstance(value, dict):
        value = ",".join(f"{key}:{text(item)}" for key, item in value.items())
    spec = text(value).replace(" ", "").lower()
    found = []
    for part in (spec if ":" in spec else f"*:{spec}").split(","):
        match = re.fullmatch(r"(?:\*|([0-9]{1,9})(?:-([0-9]{1,9}))?):(\w+)", part)
        if not match or match[3] not in _STREAMS:
            raise ValueError(
                "It takes all, none, stdout or stderr (or 3, 0, 1, 2), or one of those for each "
                "rank, as in 0:1,1:3 or 0:all,*:stderr."
            )
        first, last = int(match[1] or 0), int(match[2] or match[1] or MAX_WORLD_SIZE)
        found.append((range(first, last + 1), _STREAMS[match[3]]))
    return sorted(found, key=lambda route: len(route[0]))  # the most specific wins


def routing(value: Any) -> str:
    routes(value)
    if isinstance(value, dict):
        return ",".join(f"{key}:{text(item)}" for key, item in value.items())
    return text(value)


def endpoint(value: str) -> tuple[str, int]:
    """HOST:PORT, with an IPv6 address in brackets."""
    match = re.fullmatch(r"(?:\[([^\]\s]+)\]|([^:\[\]\s/]*))(?::([^:]*))?", value)
    if not match:
        raise ValueError("It takes HOST:PORT; an IPv6 address goes in brackets, as in [::1]:29500.")
    host, port = match[1] or match[2], match[3]
    if not host:
        raise ValueError("The host is missing. Write HOST:PORT.")
    if not port:
        raise ValueError(f"The port is missing. Write {join_endpoint(host, 29500)}, say.")
    if not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError("The port must be a number from 0 to 65535.")
    return host, int(port)


def is_loopback(host: str) -> bool:
    """By its spelling alone. A host name that only resolves to loopback does not count."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def join_endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def meeting_point(value: Any) -> str | None:
    """HOST:PORT, a path (which has a slash), or None for the default."""
    if value is None:
        return None
    scheme, separator, rest = text(value).partition("://")
    if not separator:
        scheme, rest = ("file" if "/" in scheme else "tcp"), scheme
    if scheme == "tcp":
        return join_endpoint(*endpoint(rest))
    if scheme == "env":
        return "env://"
    if scheme != "file":
        raise ValueError(f"The scheme {scheme}:// is unknown. Use tcp://, file:// or env://.")
    if not rest:
        raise ValueError("The path is missing. Write file:///shared/folder/name.")
    return rest if "/" in rest else f"./{rest}"


Duration = Annotated[float, duration]
Limit = Annotated[float | None, limit]
Size = Annotated[int | None, byte_count]
Words = Annotated[list[str], words]
SignalName = Annotated[str, signal_name]
Positive = Annotated[int, lambda value: integer(value, 1, MAX_WORLD_SIZE)]
