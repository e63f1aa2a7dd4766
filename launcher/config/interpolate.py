"""Resolve `${...}` with OmegaConf, keeping what differs by rank for the plan to fill in."""

import re
import time
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.yamlfile import MAX_BYTES, MAX_VALUES
from launcher.errors import suggest
from launcher.model.values import PLACEHOLDER, PLACEHOLDERS, placeholder

EXAMPLES = Path(__file__).parent.parent / "examples"
_REFERENCE = re.compile(r"(?<!\\)\$\{([\w.-]+)\}")
_OF_A_ROLE = re.compile(r"(?<!\\)((?:\\\\)*)\$\{((?:port|host|address|addresses|each):[\w.-]+)\}")


class Unresolved(Exception):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def escape(text: str) -> str:
    """Text as OmegaConf reads it back unchanged, placeholders included."""
    quoted = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text)
    return re.sub(r"(\\*)" + PLACEHOLDER.pattern, lambda m: f"{m[1] * 2}${{{m[2]}}}", quoted)


def resolve(tree: dict[str, Any]) -> dict[str, Any]:
    tree = dict(_with_placeholders(tree))
    leaves = dict(_leaves(tree, ""))
    pending = {key: leaf for key, leaf in leaves.items() if "${" in str(leaf)}
    if not pending:
        return tree
    _check_growth(leaves, pending)
    if not OmegaConf.has_resolver("now"):
        OmegaConf.register_new_resolver("now", time.strftime, use_cache=True)
    scope = {name: placeholder(name) for name in PLACEHOLDERS} | {"examples": str(EXAMPLES)}
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(scope | tree), resolve=True)
    except (OmegaConfBaseException, RecursionError) as error:
        key = str(getattr(error, "full_key", None) or next(iter(pending)))
        problem = str(error).partition("\n")[0]
        if unset := re.search(r"Environment variable '(.*)' not found", problem):
            fix = f"Set it, or give {key.partition('[')[0]}=VALUE"
            if key.startswith("job.command"):
                fix = "Set it, or give the whole command after `--`"
            raise Unresolved(key, f"it needs the variable {unset[1]}. {fix}") from None
        if missing := re.search(r"Interpolation key '(.*)' not found", problem):
            problem = f"nothing is called {missing[1]}. {suggest(missing[1], [*scope, *leaves])}"
        raise Unresolved(key, f"{problem.rstrip('.')} (write \\${{ for a literal ${{)") from None
    return {key: resolved[key] for key in tree}


def _with_placeholders(value: Any) -> Any:
    """For ports and addresses. As resolvers of OmegaConf's, they would be a caller's too."""
    if isinstance(value, dict):
        return {key: _with_placeholders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_placeholders(item) for item in value]
    if isinstance(value, str):
        return _OF_A_ROLE.sub(lambda m: m[1][::2] + placeholder(m[2]), value)
    return value


def _leaves(value: Any, key: str) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        parts = [(f"{key}.{name}".lstrip("."), item) for name, item in value.items()]
        return [leaf for name, item in parts for leaf in _leaves(item, name)]
    return [(key, value)]


def _check_growth(leaves: dict[str, Any], pending: dict[str, Any]) -> None:
    """References can multiply as aliases do, so bound the work before OmegaConf starts on it."""
    costs: dict[str, tuple[int, int]] = {}

    def cost(key: str, path: tuple[str, ...]) -> tuple[int, int]:
        if key in path or len(path) > 32:
            raise Unresolved(path[0], "it refers to itself, or through more than 32 steps")
        if key not in costs:
            steps, size = 1, len(str(leaves[key]))
            for name in _REFERENCE.findall(str(leaves[key])):
                dots = len(name) - len(name.lstrip("."))
                name = ".".join([*key.split(".")[:-dots], name[dots:]]) if dots else name
                inside = (k for k in leaves if f"{k}.".startswith(f"{name}.") or f"{k}." in name)
                for target in [name] if name in leaves else inside:
                    more = cost(target, (*path, key))
                    steps, size = steps + more[0], size + more[1]
            costs[key] = steps, size
        return costs[key]

    steps = size = 0
    for key in pending:
        steps, size = steps + cost(key, ())[0], size + cost(key, ())[1]
        if steps > MAX_VALUES or size > 2 * MAX_BYTES:
            raise Unresolved(key, f"it expands past the limit of {MAX_VALUES:,} values or 2 MiB")
