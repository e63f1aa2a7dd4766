"""Check a merged tree against the schema and the plugins' options, and build the Config."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

from launcher.config import withheld
from launcher.config.coerce import coerce, hints
from launcher.errors import LaunchError, suggest
from launcher.model import schema, values
from launcher.model.schema import GROUPS, Config
from launcher.registry import Registry

_PER_RANK = ("job.command", "job.args", "job.env", "job.wrapper", "ready.command")


class _Located(LaunchError):
    """Its message already says where the fault is."""


class Validator:
    def __init__(
        self, registry: Registry, origins: dict[str, str], lacking: dict[str, Any]
    ) -> None:
        """`lacking` has the values from which a secret was withheld, by dotted key."""
        self.registry = registry
        self.origins = origins
        self.lacking = lacking
        self.role = ""

    @contextlib.contextmanager
    def for_role(self, name: str) -> Iterator["Validator"]:
        """One that takes keys to be that role's. Errors say which role they are about."""
        inner = copy.copy(self)
        inner.role = name
        try:
            yield inner
        except _Located:
            raise
        except LaunchError as error:
            raise inner.error("job", str(error)) from None

    def _spellings(self, key: str) -> list[str]:
        """A role has a key from its own section, or else from the job's."""
        return [f"roles.{self.role}.{key}", key] if self.role else [key]

    def origin(self, key: str) -> str:
        for full in self._spellings(key.partition("[")[0]):
            inside = [at for name, at in self.origins.items() if name.startswith(f"{full}.")]
            if full in self.origins or inside:
                return self.origins.get(full) or next(iter(inside), "")
        return ""

    def error(self, key: str, message: str) -> LaunchError:
        origin = self.origin(key)
        message = f"in the role {self.role}, {message}" if self.role else message
        return _Located(f"{origin}: {message}" if origin else message)

    def check_keys(self, tree: dict[str, Any]) -> None:
        sections = self.registry.sections()
        for name, section in tree.items():
            if name not in sections:
                inner = next(iter(section), None) if isinstance(section, dict) else None
                raise self.unknown(f"{name}.{inner}" if inner else name)
            if not isinstance(section, dict):
                example = next(iter(schema.keys(sections[name])), "name")
                raise self.error(name, f"{name} is a section. Set its keys, like {name}.{example}.")
            for key in section:
                if f"{name}.{key}" not in self.registry.config_keys() and not (
                    name in GROUPS and key == "name"
                ):
                    if name in GROUPS:
                        self.registry.check(name, str(section.get("name")))
                    raise self.unknown(f"{name}.{key}")

    def unknown(self, key: str) -> LaunchError:
        known = [*self.registry.config_keys(), *GROUPS, "recipe"]
        moved = [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")]
        otherwise = f"`launch help keys` lists them; a script's own flag goes in job.args.{key}."
        hint = f"Did you mean {moved[0]}?" if len(moved) == 1 else suggest(key, known, otherwise)
        return self.error(key, f"there is no key {key}. {hint}")

    def build(self, tree: dict[str, Any]) -> Config:
        built: dict[str, Any] = {}
        for name, kind in schema.sections().items():
            section = tree[name]
            given = {key: self.value(name, key, kind, section[key]) for key in schema.keys(kind)}
            if name in GROUPS:
                given["name"] = str(section.get("name"))
                try:
                    self.registry.check(name, given["name"])
                except LaunchError as error:
                    raise self.error(f"{name}.name", str(error)) from None
                rest = {key: value for key, value in section.items() if key not in given}
                given["extra"] = self.plugin_options(name, given["name"], rest)
            built[name] = kind(**given)
        for name, listener in self.registry.listeners.items():
            section = tree.get(name, {}).items()
            if given := {key: self.value(name, key, listener.options, v) for key, v in section}:
                built.setdefault("listeners", {})[name] = given
        return Config(**built)

    def value(self, section: str, name: str, kind: type, value: Any) -> Any:
        key = f"{section}.{name}".lstrip(".")
        if "\\x00" in repr(value) and key not in _PER_RANK:
            raise self.error(
                key, f"{key} cannot use the rank or run; {', '.join(_PER_RANK[:-1])} can."
            )
        self.refuse_withheld(key, value)
        try:
            return coerce(hints(kind)[name], value)
        except ValueError as error:
            raise self.error(key, f"{key} cannot be {repr(value)[:80]}. {error}") from None

    def refuse_withheld(self, key: str, value: Any) -> None:
        """No program is given `<redacted>` in place of a secret."""
        if values.REDACTED not in repr(value):
            return
        for inner, stored in self.lacking.items():
            if any(f"{inner}.".startswith(f"{full}.") for full in self._spellings(key)):
                problem = f"{inner} has a secret that was withheld from this file"
                raise self.error(inner, f"{problem}. {withheld.how_to_give(inner, stored)}")

    def plugin_options(self, group: str, chosen: str, given: dict[str, Any]) -> dict[str, Any]:
        providers = self.registry.providers[group]
        options = {}
        for key, value in given.items():
            owners = [name for name, each in providers.items() if key in schema.keys(each.options)]
            if chosen in owners or chosen == "auto":
                kind = providers[chosen if chosen in owners else owners[0]].options
                options[key] = self.value(group, key, kind, value)
            elif not self.origin(f"{group}.{key}"):
                # In a file it is fine: the same config also runs where that plugin is chosen.
                choices = " or ".join(f"{group}={name}" for name in owners)
                raise LaunchError(
                    f"{group}.{key} has no meaning with {group}={chosen}. Add {choices}."
                )
        return options

    def check_together(self, config: Config) -> None:
        topology = config.topology
        if topology.node_rank is not None and topology.node_rank >= topology.all_nodes:
            raise self.error(
                "topology.node_rank",
                f"topology.node_rank={topology.node_rank} needs more than topology.nodes="
                f"{topology.nodes}. Node ranks count from 0.",
            )
        each = topology.processes_per_node
        if isinstance(each, int) and each * topology.max_nodes > values.MAX_WORLD_SIZE:
            raise self.error(
                "topology.nodes",
                f"{each * topology.max_nodes:,} ranks is past the limit of "
                f"{values.MAX_WORLD_SIZE:,}. Lower topology.nodes.",
            )
        if topology.all_nodes > values.MAX_WORLD_SIZE:
            raise self.error(
                "topology.spares", "no cluster has so many spares. Lower their number."
            )
        if not config.restart.check_timeout:
            raise self.error("restart.check_timeout", "restart.check_timeout must be more than 0.")
        for key in ("init", "heartbeat"):
            if not getattr(config.timeouts, key):
                raise self.error(f"timeouts.{key}", f"timeouts.{key} must be more than 0.")
        for name in config.job.env:
            if name in ("LAUNCH_RANK_DIR", "LAUNCH_LOG_DIR", "LAUNCH_AGENT"):
                raise self.error(f"job.env.{name}", f"{name} is the launcher's own. Leave it out.")
            if not re.fullmatch(r"[^=\0]+", name):
                raise self.error(f"job.env.{name}", f"{name!r} cannot name a variable. Rename it.")
        for name in re.findall(r"\$\{(\w*)\}", config.logs.prefix):
            known = ["rank", "local_rank", "node_rank", "host", "attempt", "role", "replica"]
            if name not in known:
                raise self.error(
                    "logs.prefix", f"logs.prefix has no {name}. {suggest(name, known)}"
                )
