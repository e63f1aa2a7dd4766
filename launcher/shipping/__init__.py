"""Take a job's code, and `launch` itself, to nodes that have neither. See docs/plugins.md."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from launcher.model.job import Job, shell_path
from launcher.model.program import NODES_RECORDS, RECORD, ROLES_HERE, WAY_IN
from launcher.shipping.variables import forwarded

__all__ = [
    "KEEPER_PORT",
    "PREPARING",
    "REPLACE_ME",
    "RUN_FAILED",
    "forwarded",
    "keeper_parcel",
    "keeper_script",
    "node_dir",
    "parcels",
    "resident_script",
    "route_script",
    "unpack_agent",
    "unpacked_agent",
    "way_in",
    "way_in_script",
]

REPLACE_ME = os.EX_TEMPFAIL
"""The exit code of a `resident_script` whose node should be replaced."""
RUN_FAILED = 76
"""Its exit code when the run has ended and has not succeeded, so that no node should follow it."""
PREPARING = """printf '\\n{"type":"preparing"}\\n'"""
"""Shell with which a route says that it has reached its node, which has yet to be set up."""
_VACANT = """printf '\\n{"type":"vacant"}\\n'"""
_WATCH_THE_CLIENT = """\
exec 8>&1
launch_watcher=$( (trap '' PIPE; while sleep 1 8>&- && grep -q ') [^Z] ' /proc/$$/stat; do
    echo >&8 || { kill -TERM -$$ || kill $$; exit; }
done) </dev/null >/dev/null 2>&1 & echo $!)
exec 8>&-"""
"""Shell that ends the setup lines when nobody waits for them any more. sshd would let them run."""
KEEPER_PORT = 29401
_RELAY, _POD, _KEEPER = "launcher.node.relay", "launcher.pod", "launcher.node.files.keeper"


def node_dir(job: Job, folder: str, node: str, is_apart: bool = False) -> str:
    """A `Route.run_dir` under `folder`, for which the job's own folders have one path on all nodes.

    It follows from the run's id, so it stays the same when the run is renamed or resumed. Nodes
    that see the same `folder` share the job's files, unless one `is_apart`.
    """
    run = _as_a_name(job.run_id)[:100] + (f"-{job.token[:8]}" if job.token else "")
    if is_apart:
        run += f"-{_as_a_name(node)}"
    return f"{folder.rstrip('/')}/runs/{run}/{NODES_RECORDS}/{_as_a_name(node)}"


def _as_a_name(text: str) -> str:
    return re.sub(r"[^\w.@-]|^\.", "_", text, flags=re.ASCII)


def way_in(run_dir: str, start: int) -> str:
    """The file on a node that `sh` runs to reach the job there. `start` is `job.resumed`."""
    return f"{run_dir}/{RECORD}/start-{start}/{WAY_IN}"


def way_in_script(start: int) -> str:
    """Shell for `Route.script`, for a node that has been given the job already. Unlike
    `route_script`, it runs no setup lines, so they need not be stored."""
    relay = f'"{way_in("$run_dir", start)}"'
    return f"if [ -e {relay} ]; then exec sh {relay}; else {_VACANT}; exit; fi\n"


def route_script(job: Job, setup: Sequence[str], folder: str) -> str:
    """Shell for `Route.script`. It runs the setup lines, finds the node's Python, fetches `launch`
    into `folder` if that Python lacks it, and runs the relay. `folder` may start with `~/`."""
    relay = way_in("$run_dir", job.resumed)
    has_started = f'[ -d "{os.path.dirname(relay)}/nodes" ]'
    lines = [f'! {has_started} || exec sh "{relay}"', PREPARING]
    return "{\n" + "\n".join([*lines, *_start(job, setup, True, folder, [_RELAY])]) + "\n}\n"


def resident_script(job: Job, setup: Sequence[str], folder: str, source: str) -> str:
    """Shell for a node that starts by itself, as a pod does, from `parcels` in the folder `source`.

    The variable `run_dir` must be set. It shows the ranks' output on stdout, and a client reaches
    it by `way_in`. As it ends, it writes to descriptor 9 what that client would have
    been sent. It exits with 0 if the run has succeeded, with `RUN_FAILED` if it has ended
    otherwise, and with `REPLACE_ME` if another node should take its place. Any other code means
    that it could not start.
    """
    # On a volume, the node that this one replaces has left its own way in.
    lines = [f'rm -f "{way_in("$run_dir", job.resumed)}"']
    lines += _start(job, setup, False, folder, [_POD, shell_path(source), '"$run_dir"'])
    return "\n".join(lines) + "\n"


def keeper_script(job: Job, setup: Sequence[str], folder: str, source: str) -> str:
    """Shell for a keeper, which listens on `KEEPER_PORT` and is reached by `way_in`.

    The variable `run_dir` must be set. The folder `source` has the `keeper_parcel`, as `agent`, and
    the job's `secret`. The setup lines are run only if there is no suitable Python without them.
    """
    arguments = [_KEEPER, shell_path(source), '"$run_dir"', str(job.resumed)]
    is_new_enough = "python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null"
    lines = [f"if {is_new_enough}; then {_run_in('python3', folder, arguments)}; fi"]
    return "\n".join([*lines, *_start(job, setup, False, folder, arguments)]) + "\n"


def keeper_parcel() -> bytes:
    from . import agent

    return agent.archive(with_py_spy=False)


def parcels(job: Job) -> dict[str, bytes]:
    """What `resident_script` needs, by name. A parcel may be cut into files `NAME.000` and so on.
    The one named `order` holds the job's secret; the others are the same for jobs of a sweep."""
    from launcher.model.protocol import TO_NODE

    from . import agent, code, order

    assert job.shipment
    found = {"agent": agent.archive(), "code": code.archive(job.shipment)}
    return found | {"order": TO_NODE.encode(order.order_for(job))}


def unpack_agent(folder: str) -> None:
    """Put a copy of `launch` in a folder that the nodes see. Jobs may share the folder."""
    from . import agent, bootstrap

    if not os.path.exists(unpacked_agent(folder)):
        bootstrap.unpack(agent.archive(), f"{folder}/{agent.digest()}")


def unpacked_agent(folder: str) -> str:
    """The file with which any Python runs that copy's agent, like `job.agent_command[1]`."""
    from . import agent

    return f"{folder}/{agent.digest()}/lib/launcher/node/__main__.py"


def _start(
    job: Job, setup: Sequence[str], is_by_a_route: bool, folder: str, arguments: list[str]
) -> list[str]:
    assert job.shipment
    asked, ours = job.config.job.python, shlex.quote(job.shipment.python)
    lines = ["before=$(command -v python3)"] if is_by_a_route and not asked else []
    if job.config.roles_here:
        lines.append(f"export {ROLES_HERE}={shlex.quote(' '.join(job.config.roles_here))}")
    if setup:
        lines += _setup(setup, job.config.roles_here, is_by_a_route)
    if asked:
        lines += [f"python={shell_path(asked)}", '[ ! -d "$python" ] || python=$python/bin/python']
        missing = f"job.python is {asked}, and there is no such program. Give a Python's path."
    else:
        lines.append("python=$(command -v python3)")
        if is_by_a_route:  # unless the setup lines have activated an environment
            lines.append(f'[ "$python" != "$before" ] || [ ! -x {ours} ] || python={ours}')
        missing = "there is no python3 on PATH. Set job.python, or activate one in backend.setup."
    lines.append(
        f'command -v "$python" >/dev/null || {{ echo {shlex.quote(missing)} >&2; exit 127; }}'
    )
    return [*lines, _run_in('"$python"', folder, arguments)]


def _setup(setup: Sequence[str], roles: Sequence[str], is_by_a_route: bool) -> list[str]:
    whose = f" in the role {', '.join(roles)}" if roles else ""
    before, after = (_WATCH_THE_CLIENT, 'kill "$launch_watcher"') if is_by_a_route else (":", ":")
    failed = f"""trap 'echo "backend.setup failed with exit code $?{whose}" >&2; {after}' EXIT"""
    return [
        before,
        failed,
        "set -e",
        "{",
        *setup,
        "} </dev/null >&2",
        "set +e",
        "trap - EXIT",
        after,
    ]


def _run_in(python: str, folder: str, arguments: list[str]) -> str:
    from . import agent

    source = Path(__file__).with_name("bootstrap.py").read_text()
    words = [shlex.quote(source), agent.digest(), shell_path(folder), *arguments]
    return f"exec {python} -c {' '.join(words)}"
