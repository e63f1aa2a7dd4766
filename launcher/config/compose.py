"""Defaults, recipes, a job file and overrides, merged in that order and checked."""

import copy
import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra._internal.defaults_list import create_defaults_list
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.core.override_parser.types import OverrideType, ValueType

from launcher.config import interpolate, placement, places, roles, sources, withheld, yamlfile
from launcher.config.overrides import Override, within_a_role
from launcher.config.validate import Validator
from launcher.errors import LaunchError
from launcher.model import gangs, schema
from launcher.model.schema import GROUPS, Config
from launcher.model.values import REDACTED
from launcher.registry import Registry

_LOCK = threading.Lock()  # the ANTLR parsers behind Hydra and OmegaConf share their caches
_FREE_FORM = ("job.args", "job.env")
_MAPPED_BY_RANK = ("logs.console", "logs.file")
_DOT = "\x01"


def _below(key: str, name: object) -> str:
    """Inside a plugin's mapping, a name may have dots of its own, as Kubernetes labels do."""
    group, dot, _ = within_a_role(key).partition(".")
    is_in_a_mapping = (group in GROUPS and dot) or key == "roles"
    return f"{key}.{str(name).replace('.', _DOT) if is_in_a_mapping else name}"


@dataclass
class Layers:
    """The merged tree, and where each key was last set."""

    tree: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    """By dotted key."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The user's own, by dotted key. They supply what was withheld from a later file."""
    lacking: dict[str, Any] = field(default_factory=dict)
    """The values in which a file has `<redacted>`, and that nothing has replaced."""

    def set(self, key: str, value: Any, origin: str) -> None:
        inner = within_a_role(key)
        if inner in GROUPS and isinstance(value, str):
            key = f"{key}.name"
        if isinstance(value, dict) and inner not in _MAPPED_BY_RANK:
            for name, item in value.items():
                self.set(_below(key, name), item, origin)
            return
        if value is None and inner in (*schema.sections(), *_FREE_FORM, "roles", "ready"):
            return  # a heading with everything under it commented out
        branch, name = self.branch(key)
        branch[name] = value
        self.origins[key], self.values[key] = origin, value
        self.lacking.pop(key, None)

    def branch(self, key: str) -> tuple[dict[str, Any], str]:
        inner = within_a_role(key)
        depth = 2 if inner == key else 4
        *parents, name = key.split(".", depth if inner.startswith(_FREE_FORM) else -1)
        *parents, name = (part.replace(_DOT, ".") for part in (*parents, name))
        branch = self.tree
        for parent in parents:
            if not isinstance(branch.get(parent), dict):
                branch[parent] = {}
            branch = branch[parent]
        return branch, name

    def add(self, document: yamlfile.Document, package: str = "") -> None:
        def walk(value: Any, key: str) -> None:
            if isinstance(value, dict) and value and within_a_role(key) not in _MAPPED_BY_RANK:
                for name, item in value.items():
                    walk(item, _below(key, name))
                return
            full_key = f"{package}.{key}".lstrip(".")
            if document.text.startswith(withheld.HEADER) or REDACTED in repr(value):
                value = withheld.filled(value, self.defaults.get(full_key))
            self.set(full_key, value, document.origins.get(key, ""))
            if REDACTED in repr(value):
                self.lacking[full_key] = value

        for key, value in document.data.items():
            if key != "defaults":
                walk(value, key)

    def to_ask_for(self) -> dict[str, Any]:
        """`lacking`, by keys that an override can name. A name with dots of its own is not one."""
        found = {}
        for key, value in self.lacking.items():
            while _DOT in key:
                key, _, name = key.rpartition(".")
                value = {name.replace(_DOT, "."): value}
            found[key] = value
        return found


def compose(
    registry: Registry,
    overrides: Sequence[Override],
    job_file: Path | None = None,
    command: Sequence[str] = (),
    implied: Sequence[Override] = (),
    searched: Sequence[Path] = (),
) -> Config:
    """`command` replaces `job.command`, and is not interpolated. `implied` overrides come first.
    `searched` are more folders with recipes and the files of groups."""
    with _LOCK:
        layers = _merge(sources.Repository(registry, job_file, searched), [*implied, *overrides])
        if command:
            layers.set("job.command", [], "")
        for name in registry.listeners:
            if layers.tree.get(name) is None:  # a heading with nothing under it
                layers.tree.pop(name, None)
        validator = Validator(registry, layers.origins, layers.to_ask_for())
        validator.check_keys({k: v for k, v in layers.tree.items() if k != "roles"})
        roles.check_keys(layers.tree.get("roles", {}), validator)
        tree = _resolve(_with_defaults(layers.tree), validator)
    for override in overrides:
        if override.plus:
            _pass_the_plus_on(override, tree)
    if command:
        tree["job"]["command"] = list(command)
    config = validator.build(tree)
    backend, given = registry.backend(config.backend.name), frozenset(layers.origins)
    completed = backend.complete(config, given)
    validator.check_together(completed)
    if not tree.get("roles"):
        for reference in gangs.references(config.job):
            raise validator.error("job", f"${{{reference}}} is for a job with roles. Leave it out.")
        return completed
    if command and all("command" in each.get("job", {}) for each in tree["roles"].values()):
        raise LaunchError(
            "every role has a command of its own, so the one after `--` would not be run. "
            "Override one as roles.NAME.job.command=[...]."
        )
    has_its_nodes = "topology.nodes" in given or completed.topology != config.topology
    placed = placement.placed(roles.add_to(completed, tree, validator), has_its_nodes)
    if placed.topology.nodes != completed.topology.nodes:  # which the backend may not have
        return backend.complete(placed, given | {"topology.nodes"})
    return placed


def _merge(repository: sources.Repository, overrides: Sequence[Override]) -> Layers:
    chosen = [
        HydraOverride(
            type=OverrideType.ADD if each.key == "recipe" else OverrideType.CHANGE,
            key_or_group=each.key,
            value_type=ValueType.ELEMENT,
            _value=each.value if isinstance(each.value, list) else str(each.value),
        )
        for each in {each.key: each for each in overrides}.values()
        if each.key in (*GROUPS, "recipe") and not each.delete
    ]
    if repository.job_file:
        chosen.append(HydraOverride(OverrideType.ADD, sources.JOB_FILE, ValueType.ELEMENT, "_job_"))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = create_defaults_list(repository, "config", chosen, False, False).defaults
    except LaunchError:
        raise
    except Exception as error:  # Hydra checks some of its input with assertions
        problem = " ".join(str(error).split()) or "an entry is malformed"
        raise LaunchError(f"cannot follow the `defaults` lists: {problem}") from None

    layers = Layers()
    ours = [entry for entry in found if not str(entry.config_path).startswith(("recipe/", "file/"))]
    for entry in ours:
        layers.add(repository.documents[str(entry.config_path)], entry.package or "")
    if os.path.isfile(places.user_defaults()):
        picked = {g: layers.tree[g]["name"] for g in GROUPS if _picked(g, repository)}
        layers.add(yamlfile.read(places.user_defaults()))
        layers.defaults = copy.deepcopy(layers.values)
        for group, name in picked.items():
            layers.set(group, name, "")
    for entry in found:
        if entry not in ours:
            layers.add(repository.documents[str(entry.config_path)], entry.package or "")
    for override in overrides:
        if override.delete:
            branch, name = layers.branch(override.key)
            if name not in branch:
                raise LaunchError(f"{override}: nothing sets {override.key}. Leave it out.")
            del branch[name]
            layers.origins.pop(override.key, None)
            layers.values.pop(override.key, None)
            layers.lacking.pop(override.key, None)
        elif file := _file_of_a_section(override, repository):
            document = yamlfile.read(file)
            is_relative = sources.is_of_a_section(document, override.key)
            layers.add(document, override.key if is_relative else "")
        elif override.key in GROUPS and repository.users_file(f"{override.key}/{override.value}"):
            layers.add(repository.find(f"{override.key}/{override.value}"), override.key)
        elif override.key != "recipe":
            layers.set(override.key, copy.deepcopy(override.value), "")
    typed = frozenset(each.key for each in overrides if not each.delete)
    for key, value in repository.registry.surroundings(layers.values, typed).items():
        layers.set(key, value, "")
    return layers


def _pass_the_plus_on(override: Override, tree: dict[str, Any]) -> None:
    """For a Hydra app, `+job.args.x=1` means `+x=1`. To any other program it is `job.args.x=1`."""
    role, _, name = override.key.partition("job.args.")
    owner = tree["roles"][role.split(".")[1]] if role else tree
    job = owner.get("job", {})
    if job.get("arg_style", tree["job"]["arg_style"]) != "hydra" or name.startswith(("+", "-")):
        return
    if isinstance(job.get("args"), dict):
        job["args"] = {
            override.plus + key if f"{key}.".startswith(f"{name}.") else key: value
            for key, value in job["args"].items()
        }


def _file_of_a_section(override: Override, repository: sources.Repository) -> Path | None:
    """For `+topology=big`, with topology/big.yaml in a folder of the user's."""
    is_a_section = override.key in schema.sections() and override.key not in GROUPS
    return repository.users_file(f"{override.key}/{override.value}") if is_a_section else None


def _picked(group: str, repository: sources.Repository) -> bool:
    """Whether a recipe chose from the group, which then outranks the user's defaults file."""
    lists = (document.data.get("defaults") or [] for document in repository.documents.values())
    return any(f"override /{group}" in entry for each in lists for entry in each)


def _with_defaults(tree: dict[str, Any]) -> dict[str, Any]:
    full = dict(tree)
    for name, kind in schema.sections().items():
        defaults = {key: getattr(kind(), key) for key in schema.keys(kind)}
        full[name] = defaults | tree.get(name, {})
    return full


def _resolve(tree: dict[str, Any], validator: Validator) -> dict[str, Any]:
    sections = [tree, *tree.get("roles", {}).values()]
    # The console fills these in.
    prefixes = [each.get("logs", {}).pop("prefix", None) for each in sections]
    try:
        tree = interpolate.resolve(tree)
    except interpolate.Unresolved as error:
        raise validator.error(error.key, f"cannot resolve {error.key}: {error}.") from None
    for each, prefix in zip([tree, *tree.get("roles", {}).values()], prefixes, strict=True):
        if prefix is not None or each is tree:
            each["logs"]["prefix"] = prefix
    return tree
