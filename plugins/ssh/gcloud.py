"""The workers of a Cloud TPU, and how to log in to them, as `gcloud` knows it."""

import functools
import json
import re
import shlex
import subprocess
from dataclasses import dataclass

from launcher.hookspecs import LaunchError

# A dry run prints each worker's ssh command, joined by spaces and not quoted. So a value runs up
# to the next option, or up to the destination.
_COMMAND = re.compile(r"(?m)^.*? -T(?P<options> .*) (?P<user>\S+)@(?P<address>\S+) -- true$")
_NEXT_OPTION = re.compile(r" (?=-[io] ?\S)")
# gcloud also prints StrictHostKeyChecking=no for a worker that it has yet to meet.
_TAKEN_OVER = ("CertificateFile", "HostKeyAlias", "IdentitiesOnly", "UserKnownHostsFile")


@dataclass(frozen=True)
class Tpu:
    name: str
    zone: str | None
    project: str | None
    internal_ip: bool

    def command(self, verb: str, *flags: str) -> list[str]:
        if self.name.startswith("-"):
            raise LaunchError(f"backend.tpu is {self.name}, which is not a TPU's name. Correct it.")
        words = ["gcloud", "compute", "tpus", "tpu-vm", verb, *flags]
        if self.zone:
            words.append(f"--zone={self.zone}")
        if self.project:
            words.append(f"--project={self.project}")
        return [*words, self.name]

    def login_command(self, *flags: str) -> list[str]:
        """It installs the user's key on every worker, and records each one's host key."""
        if self.internal_ip:
            flags = ("--internal-ip", *flags)
        return self.command("ssh", "--worker=all", "--command=true", *flags)


@dataclass(frozen=True)
class Login:
    user: str
    options: tuple[str, ...]
    """For ssh. They name the user's key, and where the worker's host key is on record."""


def workers(tpu: Tpu) -> list[str]:
    """Their addresses, by worker id."""
    inside, outside = _addresses(tpu)
    if tpu.internal_ip or not all(outside):
        return inside
    return outside


def logins(tpu: Tpu) -> dict[str, Login]:
    """How gcloud would log in, by each address of each worker.

    Unlike `workers`, this is not for `launch plan`: even in a dry run, gcloud makes a key pair if
    there is none, and adds it to the user's OS Login profile.
    """
    command = tpu.login_command("--dry-run", "--quiet")
    printed = {}
    for found in _COMMAND.finditer(_run(command, f"say how to log in to {tpu.name}")):
        printed[found["address"]] = Login(found["user"], _options(found["options"]))
    result = {}
    for inside, outside in zip(*_addresses(tpu), strict=True):
        login = printed.get(inside) or printed.get(outside)
        if not login:
            raise LaunchError(
                f"`{shlex.join(command)}` shows no ssh command for {inside} that can be read. "
                "Leave out backend.tpu, and set backend.hosts and backend.ssh."
            )
        result[inside] = result[outside] = login
    return result


def _options(printed: str) -> tuple[str, ...]:
    options = ["-oStrictHostKeyChecking=yes"]
    for option in _NEXT_OPTION.split(printed):
        flag, value = option[:2], option[2:].strip()
        if flag == "-i":
            options += ["-i", value]
        elif flag == "-o" and value.partition("=")[0] in _TAKEN_OVER:
            options.append(f"-o{value}")
    return tuple(options)


@functools.cache
def _addresses(tpu: Tpu) -> tuple[list[str], list[str]]:
    """The workers' internal addresses, and their external ones, which may be empty strings."""
    text = _run(tpu.command("describe", "--format=json", "--quiet"), f"describe {tpu.name}")
    try:
        described = json.loads(text)
        state = described["state"]
        # A worker has an endpoint on each network, and gcloud uses the first.
        networks = max(1, len(described.get("networkConfigs", ())))
        endpoints = described.get("networkEndpoints", [])[::networks]
        inside = [each["ipAddress"] for each in endpoints]
        outside = [each.get("accessConfig", {}).get("externalIp", "") for each in endpoints]
    except (ValueError, KeyError, TypeError):
        raise LaunchError(
            f"cannot read what gcloud says of {tpu.name}. Use backend.hosts."
        ) from None
    if state != "READY":
        raise LaunchError(f"the TPU {tpu.name} is {state}. Start it, or wait until it is READY.")
    return inside, outside


def _run(command: list[str], purpose: str) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LaunchError(
            f"backend.tpu needs gcloud, which could not be run: {error}. Install it, or list the "
            "workers in backend.hosts."
        ) from None
    if done.returncode:
        said = " ".join(done.stderr.split())[-500:]
        raise LaunchError(f"gcloud cannot {purpose}: {said} Check backend.zone and .project.")
    return done.stdout
