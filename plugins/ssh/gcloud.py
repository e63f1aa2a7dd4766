"""The workers of a Cloud TPU, as `gcloud` knows them."""

import functools
import json
import subprocess

from launcher.hookspecs import LaunchError


@functools.cache
def workers(tpu: str, zone: str | None, project: str | None, internal: bool) -> list[str]:
    """Their addresses, by worker id."""
    command = ["gcloud", "compute", "tpus", "tpu-vm", "describe", "--format=json", "--quiet"]
    command += [f"--{k}={v}" for k, v in (("zone", zone), ("project", project)) if v]
    if tpu.startswith("-"):
        raise LaunchError(f"backend.tpu is {tpu}, which is not a TPU's name. Correct it.")
    try:
        done = subprocess.run(
            [*command, tpu], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LaunchError(
            f"backend.tpu needs gcloud, which could not be run: {error}. Install it, or list the "
            "workers in backend.hosts."
        ) from None
    if done.returncode:
        said = " ".join(done.stderr.split())[-500:]
        raise LaunchError(f"gcloud cannot describe {tpu}: {said} Check backend.zone and .project.")
    try:
        described = json.loads(done.stdout)
        state = described["state"]
        outside = [
            each.get("accessConfig", {}).get("externalIp")
            for each in described.get("networkEndpoints", ())
        ]
        inside = [each["ipAddress"] for each in described.get("networkEndpoints", ())]
    except (ValueError, KeyError, TypeError):
        raise LaunchError(f"cannot read what gcloud says of {tpu}. Use backend.hosts.") from None
    if state != "READY":
        raise LaunchError(f"the TPU {tpu} is {state}. Start it, or wait until it is READY.")
    return inside if internal or not all(outside) else outside
