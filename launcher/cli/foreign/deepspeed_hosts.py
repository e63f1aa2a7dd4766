"""DeepSpeed's hostfile, and the filters that pick hosts and devices from it."""

import re
from pathlib import Path

from launcher.config import yamlfile
from launcher.errors import LaunchError

Slots = dict[str, list[int]]
"""The devices to use on each host, in the order of the hostfile."""


def read(path: Path) -> Slots:
    hosts: Slots = {}
    for number, line in enumerate(yamlfile.decode(path).split("\n"), 1):
        words = line.partition("#")[0].split()
        if not words:
            continue
        slots = re.fullmatch(r"slots=([1-9][0-9]{0,3})", words[1]) if words[1:] else None
        if not slots or not re.fullmatch(r"\w[\w.@:%-]*", words[0], re.ASCII):
            raise LaunchError(
                f"{path}:{number}: DeepSpeed's hostfile has lines like `node1 slots=8`. For other "
                f"forms, write backend=ssh backend.hostfile={path}."
            )
        if words[0] in hosts:
            raise LaunchError(f"{path}:{number}: {words[0]} is listed twice. Keep one line.")
        hosts[words[0]] = list(range(int(slots[1])))
    if not hosts:
        raise LaunchError(f"the hostfile {path} names no host. Give one on each line.")
    return hosts


def named_by(flag: str, text: str) -> Slots:
    """From `a@b:0,2`. A host that is named without devices has an empty list."""
    named: Slots = {}
    for part in text.split("@"):
        match = re.fullmatch(r"([^:\s]+)(?::([0-9]{1,4}(?:,[0-9]{1,4})*))?", part)
        if not match:
            raise LaunchError(f"--{flag} cannot be {text[:80]!r}. Write it like node1@node2:0,2.")
        slots = map(int, re.findall("[0-9]+", match[2] or ""))
        named[match[1]] = sorted({*named.get(match[1], ()), *slots})
    return named


def filtered(hosts: Slots, flag: str, text: str) -> Slots:
    """`flag` is `include` or `exclude`."""
    named = named_by(flag, text)
    for host, slots in named.items():
        if host not in hosts:
            listed = ", ".join(list(hosts)[:8])
            raise LaunchError(f"--{flag} names {host}, which is not among the hosts: {listed}.")
        if missing := [slot for slot in slots if slot not in hosts[host]]:
            raise LaunchError(
                f"--{flag} names device {missing[0]} of {host}, which has {len(hosts[host])}. "
                "They count from 0."
            )
    kept: Slots = {}
    for host, slots in hosts.items():
        picked = (named[host] or slots) if host in named else []
        if flag == "exclude":
            picked = [slot for slot in slots if slot not in picked]
        if picked:
            kept[host] = picked
    if not kept:
        raise LaunchError(f"--{flag} {text} leaves no device to run on. Leave some.")
    return kept
