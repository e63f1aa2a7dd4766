"""What `launch doctor` finds out about the machine that this runs on."""

import dataclasses
import os
import resource
import shutil
import socket
from collections.abc import Iterator

from launcher.errors import LaunchError
from launcher.hookspecs import Accelerator, Provider
from launcher.model.finding import Finding
from launcher.model.schema import Config
from launcher.model.values import is_loopback
from launcher.node.peers import addresses as network
from launcher.registry import installed
from launcher.store.listen import resolve


def findings(config: Config) -> Iterator[Finding]:
    yield from _plugins(config)
    yield from _network()
    yield from _limits()


def can_run_a_job() -> bool:
    return not network.loopback_is_down()


def _plugins(config: Config) -> Iterator[Finding]:
    registry = installed()
    yield Finding(f"plugins: {', '.join(name for name, _ in registry.manager.list_name_plugin())}")
    for name, why in registry.broken.items():
        yield Finding(f"the plugin {name} failed to load: {why}", "Repair or uninstall it.", False)
    for provider in registry.all():
        chosen = getattr(config, provider.group).name
        for finding in _examine(provider, config):
            is_used = chosen in (provider.name, "auto")
            yield finding if is_used else dataclasses.replace(finding, breaks_jobs=False)


def _examine(provider: Provider, config: Config) -> Iterator[Finding]:
    try:
        if isinstance(provider, Accelerator):
            found = provider.discover(config, os.environ)
            why = f" ({found.missing})" if found.missing else ""
            yield Finding(f"{provider.unit}s: {len(found.devices)}{why}")
            provider.check_free(found.devices)
            if found.devices:
                for fault in provider.check_health(config, found.devices):
                    yield Finding(fault.text, "Free, reset or avoid that device.", fault.is_certain)
        yield from provider.examine(config)
    except LaunchError as error:
        yield Finding(f"{provider.group}={provider.name}: {error}", "Do as it says.")
    except Exception as error:  # `auto` passes over such a plugin
        is_named = getattr(config, provider.group).name == provider.name
        text = f"{provider.group}={provider.name}: {error}"
        yield Finding(text, "Tell the plugin's authors.", is_named)


def _network() -> Iterator[Finding]:
    name, interfaces = socket.gethostname(), network.interfaces()
    outward = [address for address in network.reachable_addresses() if not is_loopback(address)]
    yield Finding(
        f"addresses: {', '.join(f'{a} ({interfaces[a]})' for a in outward) or 'loopback only'}"
    )
    try:
        addresses = [address for _, address in resolve(name)]
        trouble = "resolves only to loopback" if all(map(is_loopback, addresses)) else ""
    except LaunchError:
        trouble = "does not resolve"
    if trouble and outward:
        yield Finding(
            f"the host name {name} {trouble}; launch copes, but other programs may not",
            f"Add `{outward[0]} {name}` to /etc/hosts, or give store.endpoint as an address.",
            breaks_jobs=False,
        )
    else:
        yield Finding(f"host name: {name}")
    if network.loopback_is_down():
        yield Finding("the loopback interface is down", "Run `ip link set lo up`.")
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "")
    if missing := set(filter(None, chosen.split(","))) - set(interfaces.values()):
        fix = f"Unset it, or choose from: {', '.join(sorted(set(interfaces.values())))}."
        yield Finding(f"GLOO_SOCKET_IFNAME names {', '.join(missing)}, which has no address", fix)


def _limits() -> Iterator[Finding]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    fix = "Raise it with `ulimit -n 65536`: gloo opens a socket to every other rank."
    is_low = 0 <= soft < 1024
    yield Finding(f"open files: {soft} (hard limit {hard})", fix if is_low else None, soft < 256)
    if os.path.isdir("/dev/shm"):
        free = shutil.disk_usage("/dev/shm").free
        fix = "DataLoader workers and NCCL may need more: start the container with --shm-size=8g."
        text = f"shared memory: {free / 2**30:.1f} GiB free"
        yield Finding(text, fix if free < 2**30 else None, breaks_jobs=False)
