"""Which frameworks a program relies on, by its own imports or through the packages that it uses.

Only `launch plan` asks. A run finds out when a rank imports one.
"""

from __future__ import annotations

import ast
import contextlib

from .modules import MOST_FILES, Modules, Source, Unreadable
from .vouching import Standing, has_distribution, requirements_of


def frameworks_used(modules: Modules, packages: set[str], frameworks: list[str]) -> list[str]:
    """Those that are among `packages`, or that one of them cannot do without."""
    if packages.issuperset(frameworks):
        return frameworks
    required = modules.vouching.required_by(packages)
    return [name for name in frameworks if name in packages or name in required]


def is_hidden(modules: Modules, packages: list[str], frameworks: list[str]) -> bool:
    """Whether only importing `packages` can show how much of the frameworks gets preloaded."""
    if not frameworks:
        return False
    vouching = modules.vouching
    others = [name for name in packages if name not in frameworks]
    within_reach = vouching.required_by(others)
    for name in others:
        within_reach.update(requirements_of(vouching.distribution(name), extras=True))
    if within_reach.intersection(frameworks):
        return True
    # A framework may import what one of its extras has installed, such as a plugin for a device.
    for name in set(packages).intersection(frameworks):
        extras = set(requirements_of(name, extras=True)) - set(requirements_of(name, extras=False))
        for extra in filter(has_distribution, extras):
            if modules.standing(extra.replace("-", "_"), [])[0] is Standing.UNKNOWN:
                return True
    return False


def packages_imported(modules: Modules) -> set[str]:
    """The installed ones that the program's files import anywhere, reached or not."""
    packages = set()
    sources: list[Source] = list(modules.sources.values())
    for source in sources:  # which grows as imports are found
        for node in ast.walk(source.tree):
            if not isinstance(node, (ast.Import, ast.ImportFrom)):
                continue
            for module, names in source.imported(node):
                standing, package = modules.standing(module, names)
                if standing is Standing.OWN and len(sources) < MOST_FILES:
                    with contextlib.suppress(Unreadable):
                        found = modules.own_sources(module, names)
                        sources += [each for each in found if each not in sources]
                elif standing not in (None, Standing.OWN) and modules.is_installed(package):
                    packages.add(package)
    return packages
