"""What a node finds out about itself before it looks for the others."""

import contextlib
import dataclasses
import hashlib
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.command import is_python
from launcher.control.rules import Rules
from launcher.errors import LaunchError
from launcher.model import gangs
from launcher.model.job import Job, Placement
from launcher.model.messages import Hello, Notice
from launcher.model.plan import Node
from launcher.model.schema import Program
from launcher.node import checks, ports
from launcher.node.peers import addresses
from launcher.node.peers.endpoint import Appointed, AtAddress, Endpoint, InFile
from launcher.node.ranks import tree
from launcher.planning.cautions import cautions
from launcher.planning.plan import ports_needed
from launcher.planning.survey import survey
from launcher.registry import installed
from launcher.runs import code
from launcher.runs.files import write_file


@dataclass(frozen=True)
class Arrival:
    hello: Hello
    endpoint: Endpoint
    notices: list[Notice]
    local_lines: list[str] = field(default_factory=list)
    """For this node's console, since the node may never reach another."""


def as_placed(job: Job, placement: Placement) -> Job:
    """With this node's own number of ranks, and only the devices that the job was given."""
    config = job.config
    if placement.processes:
        topology = dataclasses.replace(config.topology, processes_per_node=placement.processes)
        config = dataclasses.replace(config, topology=topology)
    if job.devices:
        name = survey(config, installed(), os.environ)[0].accelerator
        env = config.job.env | installed().accelerator(name).confine(job.devices)
        config = dataclasses.replace(config, job=dataclasses.replace(config.job, env=env))
    return dataclasses.replace(job, config=config)


def arrival(job: Job, id: str, placement: Placement, rules: Rules, info: dict[str, Any]) -> Arrival:
    """`info` is the run directory's run.json."""
    config, problem = job.config, None
    try:
        node, notes = _survey(job, id)
    except LaunchError as error:
        node, notes, problem = Node(id, os.uname().nodename, "cpu", 1), [], str(error)
    node = dataclasses.replace(node, host=placement.host or node.host)
    given = config.topology.node_rank
    node_rank = placement.node_rank if given is None else given
    is_spare = node_rank is not None and node_rank >= config.topology.max_nodes
    hello = Hello(
        node=node,
        settings=rules.shared_settings,
        program="".join(_digest_of(each, job.code_prefix) for each in config.programs),
        node_rank=None if is_spare else node_rank,
        problem=placement.problem or problem,
        address=config.topology.address,
        interfaces=addresses.interfaces(),
        seat=os.uname().nodename,
        directory=info.get("token", id),
        is_anonymous=not (job.secret or config.store.secret_file or config.run.id),
        has_checks=checks.has_checks(job, node),
    )
    notices = [*map(Notice, notes), *(Notice(line, False) for line in cautions(job, installed()))]
    for why in filter(None, map(installed().why_missing, job.plugins)):
        notices.append(Notice(f"{why}, so the job goes on without it"))
    if job.is_a_checkup:
        from launcher.node import checkup

        notices.append(Notice("", findings=tuple(checkup.findings(config))))
    found = Arrival(hello, _endpoint(job, placement, node_rank), notices)
    if addresses.loopback_is_down():
        text = "loopback is down, so ranks cannot reach each other: `ip link set lo up`"
        found.local_lines.append(text)
    return found


def _digest_of(program: Program, code_prefix: str) -> str:
    """The same for nodes that run the same, though each may keep it and its Python elsewhere."""
    words = [word.replace(code_prefix, "") for word in program.command]
    words[0] = "python" if is_python(words[0]) else os.path.basename(words[0])
    for index, word in enumerate(program.command):
        if word.endswith((".py", ".sh")):
            with contextlib.suppress(OSError, ValueError):
                words[index] = hashlib.sha256(Path(program.cwd, word).read_bytes()).hexdigest()
    args = {name: str(value).replace(code_prefix, "") for name, value in program.args.items()}
    return hashlib.sha256(ascii((words, args)).encode()).hexdigest()


def _survey(job: Job, id: str) -> tuple[Node, list[str]]:
    """Raises LaunchError if this node cannot run its ranks."""
    config, registry = job.config, installed()
    node, notes = survey(config, registry, os.environ, job.devices)
    tree.check_room(node.processes)
    accelerator = registry.accelerator(node.accelerator)
    accelerator.check(config)
    accelerator.check_free(node.devices[: config.devices_for(node.processes)])
    held = {
        key: (ports.choose if key.endswith(gangs.NAMED) else ports.reserve)(count)
        for key, count in ports_needed(job, node, registry).items()
    }
    notes += filter(None, [code.drift(config.job, job.code)])
    return dataclasses.replace(node, id=id, ports=held), notes


def _endpoint(job: Job, placement: Placement, node_rank: int | None) -> Endpoint:
    config, secret = job.config, job.secret
    if config.store.secret_file and not secret:
        secret = _shared_secret(Path(job.run_dir, config.store.secret_file))
    where = config.store.endpoint or placement.endpoint or placement.meeting_file
    if config.topology.all_nodes == 1:
        return Endpoint("", config, secret)
    if where is None:
        raise LaunchError("the nodes have nowhere to meet. Set store.endpoint.")
    if placement.serves is not None and not config.store.endpoint:
        return Appointed([where, *placement.other_endpoints], placement.serves, config, secret)
    if "/" in where:
        return InFile(placement.meeting_file or where, config, secret, node_rank)
    return AtAddress(where, config, secret)


def _shared_secret(path: Path) -> str:
    try:
        if not path.exists():
            write_file(path, secrets.token_hex(32).encode(), private=True, keep=True)
        return path.read_text(errors="replace").strip()
    except OSError as error:
        raise LaunchError(f"cannot use store.secret_file={path}: {error.strerror}.") from None
