"""Build each role: the job's own config, with some keys overridden. See docs/roles.md."""

import dataclasses
import graphlib
import re
from collections.abc import Mapping
from typing import Any

from launcher.config.validate import Validator
from launcher.errors import LaunchError, suggest
from launcher.model import gangs, schema
from launcher.model.schema import GROUPS, ROLE_SECTIONS, Config, Ready, Role

_NAME = re.compile(r"[A-Za-z][\w-]{0,39}", re.ASCII)
_MOST_GANGS = 256
_WAYS_TO_SIT = ("first", "last", "every")
_OF_THE_WHOLE_JOB = {
    "job": ("name", "forward_env", "snapshot", "stop_signals", "watch"),
    "topology": ("spares", "node_rank", "address"),
    "accelerator": ("count", "shortage", "check_health"),
    "timeouts": ("init", "settle", "heartbeat", "job", "watch"),
    "logs": ("max_size",),
    "restart": ("check", "check_timeout"),
}
_UNLIKE_THE_JOBS = {"topology": {"nodes": "1"}}
_FOR_A_SERVICE = {
    "timeouts": {"stall": None, "hang": None, "silence": None},
    "job": {"find_stragglers": False, "ignore_findings": ["all"], "stop_after_steps": None},
}


def check_keys(roles: Any, validator: Validator) -> None:
    if not isinstance(roles, dict):
        raise validator.error("roles", "roles is a mapping, from each role's name to its keys.")
    for name, given in roles.items():
        where = f"roles.{name}"
        if not _NAME.fullmatch(name) or name == "dumps":
            problem = f"a role cannot be called {name}. Use a word such as trainer."
            raise validator.error(where, problem)
        if not isinstance(given, dict):
            raise validator.error(where, f"{where} has no keys. Set {where}.job.command.")
        for key, value in given.items():
            _check_key(f"{where}.{key}", key, value, validator)
        with validator.for_role(name) as inner:
            inner.check_keys({key: given[key] for key in ROLE_SECTIONS if key in given})


def _check_key(full: str, key: str, value: Any, validator: Validator) -> None:
    if key in ROLE_SECTIONS:
        for inner in _OF_THE_WHOLE_JOB.get(key, ()):
            if isinstance(value, dict) and inner in value:
                problem = f"{key}.{inner} is for the whole job. Set it outside `roles`."
                raise validator.error(f"{full}.{inner}", problem)
    elif key == "ready":
        known = list(schema.keys(Ready))
        if not isinstance(value, dict):
            raise validator.error(full, f"{full} is a section. Set one of {', '.join(known)}.")
        for inner in value.keys() - set(known):
            raise validator.error(full, f"there is no key {full}.{inner}. {suggest(inner, known)}")
    elif key == "backend" and isinstance(value, dict) and "name" not in value:
        pass  # `_node_keys` looks at these, once the backend is known
    elif key in validator.registry.sections():
        raise validator.error(full, f"{key} is for the whole job. Set it outside `roles`.")
    elif key not in schema.keys(Role):
        inside = [f"{s}.{key}" for s in ROLE_SECTIONS if key in schema.keys(schema.sections()[s])]
        hint = suggest(key, [*schema.keys(Role), "ready", *ROLE_SECTIONS])
        hint = f"Did you mean {inside[0]}?" if inside else hint
        raise validator.error(full, f"there is no key {full}. {hint}")


def add_to(config: Config, tree: dict[str, Any], validator: Validator) -> Config:
    """`tree` is resolved, and has every default. The roles are not placed yet."""
    roles = {}
    for name, given in tree["roles"].items():
        with validator.for_role(name) as inner:
            node_keys = _node_keys(config, given, inner)
            roles[name] = dataclasses.replace(_build(tree, given, inner), node_keys=node_keys)
    for name in roles:
        with validator.for_role(name) as inner:
            _check_own_keys(name, roles, inner)
            _check_relations(roles[name], roles, inner)
            for reference in gangs.references(roles[name].job, roles[name].ready.command):
                _check_reference(reference, roles[name], roles)
    _check_together(config, roles)
    return dataclasses.replace(config, roles=roles, accelerator=_accelerator(config, roles))


def _build(tree: dict[str, Any], given: dict[str, Any], validator: Validator) -> Role:
    own = {k: validator.value("", k, Role, given[k]) for k in schema.keys(Role) if k in given}
    probes = given.get("ready", {}).items()
    ready = Ready(**{key: validator.value("ready", key, Ready, value) for key, value in probes})
    base = _merged(tree, _UNLIKE_THE_JOBS)
    if own.get("service"):
        base = _merged(base, _FOR_A_SERVICE)
    for group in set(GROUPS) & given.keys():
        if given[group].get("name", base[group].get("name")) != base[group].get("name"):
            common = schema.keys(schema.sections()[group])  # without another plugin's options
            base[group] = {key: base[group][key] for key in common}
    config = validator.build(_merged(base, {k: given[k] for k in ROLE_SECTIONS if k in given}))
    validator.check_together(config)
    role = Role(**own, ready=ready, **{name: getattr(config, name) for name in ROLE_SECTIONS})
    # A rank that waits for another role's answer would look like one that is slow.
    calls_another = any(not each.startswith("port:") for each in gangs.references(role.job))
    if calls_another and "find_stragglers" not in given.get("job", {}):
        role = dataclasses.replace(role, job=dataclasses.replace(role.job, find_stragglers=False))
    return role


def _node_keys(config: Config, role: dict[str, Any], validator: Validator) -> dict[str, Any]:
    """Those of a role's `backend` keys that differ from the job's."""
    backend, given = validator.registry.backend(config.backend.name), role.get("backend", {})
    validator.check_keys({"backend": given | {"name": backend.name}})
    found = {}
    for key, value in validator.plugin_options("backend", backend.name, given).items():
        if role.get("beside") and key in backend.node_keys:
            problem = f"`beside` gives it another role's nodes. Leave out backend.{key}."
            raise validator.error(f"backend.{key}", problem)
        if value == getattr(backend.settings(config), key):
            continue
        if key not in backend.node_keys:
            problem = f"with backend={backend.name}, backend.{key} is for the whole job."
            raise validator.error(f"backend.{key}", f"{problem} Set it outside `roles`.")
        found[key] = value
    return found


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        is_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if is_nested else value
    return merged


# Checks.


def _check_own_keys(own: str, roles: Mapping[str, Role], validator: Validator) -> None:
    role = roles[own]
    if not role.job.command:
        hint = suggest(own, [name for name in roles if name != own], "Set its job.command.")
        raise validator.error("job.command", f"there is nothing to run. {hint}")
    if role.topology.processes_per_node == "auto":
        problem = "topology.processes_per_node cannot be auto, since roles share nodes."
        raise validator.error("topology.processes_per_node", f"{problem} Give it a number.")
    if ":" in role.topology.nodes:
        raise validator.error("topology.nodes", "topology.nodes cannot be a range. Give a number.")
    for name in role.ports:
        if not _NAME.fullmatch(name) or role.ports.count(name) > 1:
            problem = f"{name} cannot name a port. Give each a word of its own, as in [http, rpc]."
            raise validator.error("ports", problem)
    port = role.ready.port
    if port and not (port in role.ports or (port.isdecimal() and 0 < int(port) < 65536)):
        hint = suggest(port, role.ports, "List it in `ports`.")
        raise validator.error("ready.port", f"ready.port is {port}, which it lacks. {hint}")
    if role.ready.path and not port:
        raise validator.error("ready.path", "ready.path needs ready.port too. Set that.")
    if role.ready.path and not re.fullmatch(r"/[!-~]*", role.ready.path):
        problem = "ready.path must start with a slash and have no spaces, as in /health."
        raise validator.error("ready.path", problem)


def _check_relations(role: Role, roles: Mapping[str, Role], validator: Validator) -> None:
    target, _, which = (role.beside or "").partition(".")
    for key, names in (("after", role.after), ("beside", filter(None, [target]))):
        for name in names:
            if name not in roles:
                problem = f"`{key}` names {name}, which is no role. {suggest(name, roles)}"
                raise validator.error(key, problem)
    if which and which not in _WAYS_TO_SIT:
        raise validator.error(
            "beside", f"`beside` cannot end in {which}. {suggest(which, _WAYS_TO_SIT)}"
        )
    if role.beside and (role.own_nodes or (role.topology.max_nodes > 1 and which != "every")):
        problem = "`beside` decides its nodes. Leave out own_nodes and topology.nodes."
        raise validator.error("beside", problem)


def _check_reference(reference: str, own: Role, roles: Mapping[str, Role]) -> None:
    kind, _, target = reference.partition(":")
    name, dot, port = target.partition(".")
    role: Role | None = roles.get(name)
    if kind == "port" and not dot:
        role, name, port = own, "this role", name
    elif bool(dot) == (kind == "host"):
        form = "ROLE" if kind == "host" else "ROLE.PORT"
        raise LaunchError(f"cannot read ${{{reference}}}. Write ${{{kind}:{form}}}.")
    if role is None:
        raise LaunchError(
            f"${{{reference}}} names {name}, which is no role. {suggest(name, roles)}"
        )
    if kind != "host" and port not in role.ports:
        hint = suggest(port, role.ports, "List it in that role's `ports`.")
        raise LaunchError(f"${{{reference}}} names a port that {name} lacks. {hint}")
    if kind in ("address", "host", "port") and name in roles and role.replicas > 1:
        raise LaunchError(
            f"${{{reference}}} could mean any of the {role.replicas} replicas of {name}. "
            f"${{addresses:{name}.{port or 'PORT'}}} lists them all."
        )


def _check_together(config: Config, roles: Mapping[str, Role]) -> None:
    if all(role.service for role in roles.values()):
        raise LaunchError(
            "every role is a service, so the job would never end. Leave `service` out of one."
        )
    if sum(role.replicas for role in roles.values()) > _MOST_GANGS:
        raise LaunchError(f"a job can have {_MOST_GANGS} replicas in all. Ask for fewer.")
    if config.topology.min_nodes < config.topology.max_nodes:
        raise LaunchError("a job with roles needs one number in topology.nodes. Give it one.")
    if config.topology.spares and any(role.node_keys for role in roles.values()):
        raise LaunchError(
            "a spare cannot stand in for any node, since a role has `backend` keys of its own. "
            "Set topology.spares=0."
        )
    besides = {name: [r.beside.partition(".")[0]] for name, r in roles.items() if r.beside}
    for key, graph in (("after", {n: r.after for n, r in roles.items()}), ("beside", besides)):
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as cycle:
            chain = f" {key} ".join(reversed(cycle.args[1]))
            raise LaunchError(
                f"the roles go round in a circle: {chain}. Drop one `{key}`."
            ) from None


def _accelerator(config: Config, roles: Mapping[str, Role]) -> schema.AcceleratorChoice:
    """That of the nodes. Roles have its devices, or none."""
    choices = [config.accelerator, *(role.accelerator for role in roles.values())]
    named = {each.name: each for each in reversed(choices) if each.name not in ("auto", "cpu")}
    if len(named) > 1:
        raise LaunchError(
            f"the roles ask for {' and '.join(sorted(named))}, and a job's nodes are all alike. "
            "Name one accelerator, and cpu for the roles that need none."
        )
    if config.accelerator.shortage == "shrink":
        raise LaunchError("accelerator.shortage=shrink cannot tell which role to shrink. Unset it.")
    return next(iter(named.values()), config.accelerator)


# The other way.


def as_tree(name: str, config: Config, tree: Mapping[str, Any], job: Mapping[str, Any]) -> Any:
    """What to store of a role. `tree` has its sections, and `job` those of the whole job. Only what
    differs is kept, so that a later override of the job's keys reaches the role."""
    role = config.roles[name]
    found: dict[str, Any] = {key: getattr(role, key) for key in schema.keys(Role)}
    found["ready"] = tree["ready"]
    if role.node_keys and not role.beside:
        found["backend"] = tree["node_keys"]
    usual = _merged(job, _FOR_A_SERVICE) if role.service else job
    for section in ROLE_SECTIONS:
        # The job's own topology and accelerator have been worked out from the roles'.
        is_derived = section in ("topology", "accelerator")
        own = dict(tree[section]) if is_derived else _unlike(tree[section], usual[section])
        for key in _OF_THE_WHOLE_JOB.get(section, ()):
            own.pop(key, None)
        if own:
            found[section] = own
    return found


def _unlike(own: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in own.items():
        if isinstance(value, dict) and isinstance(usual.get(key), dict):
            found |= {key: inner} if (inner := _unlike(value, usual[key])) else {}
        elif key not in usual or value != usual[key]:
            found[key] = value
    return found
