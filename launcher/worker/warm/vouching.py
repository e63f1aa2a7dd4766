"""Which modules the template may import on the ranks' behalf."""

from __future__ import annotations

import contextlib
import enum
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator

from ..frames import is_library, is_standard

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Standing(enum.Enum):
    VOUCHED = "the template may import it"
    BYSTANDER = "each rank imports it, but no other import depends on that"
    NAMESPACE = "it is only a folder, so what counts is the module inside"
    OWN = "it is the user's code"
    UNKNOWN = "it is installed, and nobody vouches for it"


class Vouching:
    def __init__(self, order: dict[str, Any]) -> None:
        self.by_plugins = frozenset(order["packages"])
        self.by_user = frozenset(name.partition(".")[0] for name in order["preload"])
        self.bystanders = frozenset(order["bystanders"])
        self.distributions: dict[str, str] = {}

    def standing(self, spec: Any) -> Standing:
        """For a top-level module, or one directly inside a namespace package."""
        if spec.name.partition(".")[0] in self.by_user:
            return Standing.VOUCHED
        if spec.origin in ("built-in", "frozen"):
            return Standing.VOUCHED
        if spec.origin is None and spec.submodule_search_locations is not None:
            return Standing.NAMESPACE
        if spec.has_location and is_standard(spec.origin):
            return Standing.VOUCHED
        # A plugin vouches for the installed `datasets`, not for the user's folder of that name.
        if spec.has_location and not is_library(spec.origin):
            return Standing.OWN
        if spec.name in self.by_plugins:
            return Standing.VOUCHED
        return Standing.BYSTANDER if spec.name in self.bystanders else Standing.UNKNOWN

    def is_required(self, spec: Any) -> bool:
        """Whether a vouched package that is being imported cannot be installed without this one.

        What a package requires is part of it, and changes from one release to the next.
        """
        from importlib import metadata

        loaded = sorted(sys.modules.keys() & (self.by_plugins | self.by_user))
        folders = [each for name in loaded for each in getattr(sys.modules[name], "__path__", ())]
        if any(str(spec.origin).startswith(folder + os.sep) for folder in folders):
            return True  # a copy that it carries, as setuptools does
        for name in self._with_requirements(loaded):
            with contextlib.suppress(metadata.PackageNotFoundError):
                if _contains(metadata.distribution(name), spec.name):
                    return True
        return False

    def required_by(self, modules: Iterable[str]) -> set[str]:
        """The distributions that have these modules, and all that those cannot do without."""
        return set(self._with_requirements(modules))

    def _with_requirements(self, modules: Iterable[str]) -> Iterator[str]:
        todo = [self.distribution(name) for name in modules]
        seen = set()
        for name in todo:  # which grows as requirements are found
            if name not in seen:
                seen.add(name)
                yield name
                todo += requirements_of(name, extras=False)

    def distribution(self, module: str) -> str:
        """The name that a package is installed by, such as scikit-learn for `sklearn`."""
        from importlib import metadata

        if module not in self.distributions:
            candidates = itertools.chain(
                metadata.distributions(name=module), metadata.distributions()
            )
            owners = (each.metadata["Name"] for each in candidates if _contains(each, module))
            self.distributions[module] = next(owners, module)
        return self.distributions[module]


def _contains(distribution: Any, module: str) -> bool:
    files, start = f"\n{distribution.read_text('RECORD')}", f"\n{module.replace('.', os.sep)}"
    return f"{start}/" in files or f"{start}." in files


def requirements_of(distribution: str, extras: bool) -> list[str]:
    """The names in its `Requires-Dist` lines. There are none if it is not installed."""
    from importlib import metadata

    try:
        lines = metadata.requires(distribution) or []
    except metadata.PackageNotFoundError:
        return []
    wanted = (line for line in lines if extras or not re.search(r"\bextra\s*==", line))
    return [re.split(r"[^\w.-]", line)[0] for line in wanted]


def has_distribution(distribution: str) -> bool:
    from importlib import metadata

    return any(True for _ in metadata.distributions(name=distribution))
