"""Load the installed plugins, and look up what they provide."""

import dataclasses
import functools
import importlib.metadata
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import pluggy

from launcher import hookspecs
from launcher.errors import LaunchError, suggest
from launcher.hookspecs import (
    Accelerator,
    Backend,
    Framework,
    Listener,
    Preload,
    Provider,
    StoreType,
)
from launcher.model import schema
from launcher.model.schema import GROUPS, Config

BROUGHT_PLUGINS = "LAUNCH_PLUGINS"
"""On a node, this variable names the folder of the plugins that came with the job."""
_AUTO = ("accelerator", "framework")


class Registry:
    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("launch")
        self.manager.add_hookspecs(hookspecs)
        self.providers: dict[str, dict[str, Provider]] = {group: {} for group in GROUPS}
        self.listeners: dict[str, Listener] = {}
        self.broken: dict[str, str] = {}
        self.foreign: dict[str, importlib.metadata.EntryPoint] = {}
        """The plugins that have loaded and are not built in."""
        self._provided: dict[str, list[Provider]] = {}
        self._recipe_dirs: list[Path] = []
        self._preloads: list[Preload] = []

    def load(self, entry: importlib.metadata.EntryPoint) -> None:
        """Take all of a plugin or none of it, so a broken one breaks only the jobs that ask."""
        try:
            self.manager.register(entry.load(), entry.name)
            provided = list(self._call("launch_providers", entry.name) or ())
            folder = self._call("launch_recipes", entry.name)
            preload = self._call("launch_preload", entry.name)
            if preload is not None and not isinstance(preload, Preload):
                raise TypeError("launch_preload must return a Preload")
            for provider in provided:
                provider.options()
                if isinstance(provider, Listener):
                    if provider.name in self.sections():
                        raise ValueError(f"the config has a section {provider.name} already")
                elif provider.name in self.providers[provider.group]:
                    raise ValueError(f"another plugin provides {provider.group}={provider.name}")
            self._recipe_dirs += [Path(folder)] if folder else []
            self._preloads += [preload] if preload else []
        except (Exception, SystemExit) as error:
            self.broken[entry.name] = f"{type(error).__name__}: {error}"
            plugin = self.manager.get_plugin(entry.name)
            if plugin is not None and not _is_ours(getattr(plugin, "__name__", "")):
                self.manager.unregister(plugin)
            return
        self._provided[entry.name] = provided
        if not _is_ours(entry.value):
            self.foreign[entry.name] = entry
        for provider in provided:
            if isinstance(provider, Listener):
                self.listeners[provider.name] = provider
            else:
                self.providers[provider.group][provider.name] = provider

    def _call(self, hook: str, plugin: str) -> Any:
        for implementation in getattr(self.manager.hook, hook).get_hookimpls():
            if implementation.plugin_name == plugin:
                return implementation.function()
        return None

    def used_by(self, config: Config, frameworks: tuple[str, ...]) -> dict[str, bool]:
        """Other people's plugins that have a part in a job, each with whether the job asks for it.
        The rest, such as one that hears every job, only take part because they are installed."""
        asked = {(group, getattr(config, group).name) for group in GROUPS}
        asked |= {("framework", name) for name in frameworks}
        for name, listener in self.listeners.items():
            if listener.settings(config) != listener.options():
                asked.add((listener.group, name))
        hooks = (self.manager.hook.launch_event, self.manager.hook.launch_preload)
        used = {each.plugin_name: False for hook in hooks for each in hook.get_hookimpls()}
        for plugin, provided in self._provided.items():
            if any((each.group, each.name) in asked for each in provided):
                used[plugin] = True
            elif any(
                isinstance(each, Listener) or (each.group, "auto") in asked for each in provided
            ):
                used[plugin] = False
        return {plugin: is_asked for plugin, is_asked in used.items() if plugin in self.foreign}

    def why_missing(self, plugin: str) -> str | None:
        """On a node, for a plugin that the client has."""
        if plugin in self.foreign:
            return None
        why = self.broken.get(plugin, "it is not installed, and is too large to be sent")
        return f"the plugin {plugin} cannot be loaded on {os.uname().nodename} ({why})"

    def check_has(self, plugins: dict[str, bool]) -> None:
        for plugin, is_asked_for in plugins.items():
            if is_asked_for and (why := self.why_missing(plugin)):
                raise LaunchError(f"{why}. Install it there, with what it needs.")

    def check(self, group: str, name: str) -> None:
        known = [*self.providers[group], *(["auto"] if group in _AUTO else [])]
        if name not in known:
            failures = "".join(
                f" The plugin {plugin} failed to load ({why}); repair or reinstall it."
                for plugin, why in self.broken.items()
            )
            raise LaunchError(f"there is no {group} named {name}. {suggest(name, known)}{failures}")

    def _get(self, group: str, name: str) -> Provider:
        self.check(group, name)
        return self.providers[group][name]

    def backend(self, name: str) -> Backend:
        return cast(Backend, self._get("backend", name))

    def accelerator(self, name: str) -> Accelerator:
        return cast(Accelerator, self._get("accelerator", name))

    def framework(self, name: str) -> Framework:
        return cast(Framework, self._get("framework", name))

    def store(self, name: str) -> StoreType:
        return cast(StoreType, self._get("store", name))

    def all(self) -> list[Provider]:
        return [each for group in self.providers.values() for each in group.values()]

    def in_ranks(
        self, config: Config, accelerator: str, frameworks: tuple[str, ...]
    ) -> list[Provider]:
        """Those that shape a rank, in the order in which their variables apply."""
        chosen = [self.store(config.store.name), self.accelerator(accelerator)]
        return [*chosen, *map(self.framework, frameworks)]

    def recipe_dirs(self) -> list[Path]:
        return self._recipe_dirs

    def preloads(self) -> list[Preload]:
        return self._preloads

    def surroundings(
        self, values: dict[str, Any], typed: frozenset[str] = frozenset()
    ) -> dict[str, Any]:
        hook = self.manager.hook.launch_surroundings
        return hook(environ=os.environ, given=frozenset(values), values=values, typed=typed) or {}

    def hidden_variables(self, environ: Mapping[str, str]) -> list[str]:
        answers = self.manager.hook.launch_hidden_variables(environ=environ)
        return [name for names in answers for name in names]

    def cautions(self) -> list[str]:
        answers = self.manager.hook.launch_cautions(environ=os.environ)
        return [line for lines in answers for line in lines]

    def sections(self) -> dict[str, Any]:
        return schema.sections() | {name: each.options for name, each in self.listeners.items()}

    def config_keys(self) -> dict[str, "dataclasses.Field[Any]"]:
        """Every config key by its dotted name, the plugins' included."""
        kinds = [*self.sections().items(), *((each.group, each.options) for each in self.all())]
        return {
            f"{section}.{name}": field
            for section, kind in kinds
            for name, field in schema.keys(kind).items()
        }


def _is_ours(module: str) -> bool:
    return module.startswith("launcher.plugins.")


@functools.cache
def installed() -> Registry:
    registry = Registry()
    if folder := os.environ.get(BROUGHT_PLUGINS):
        sys.path.insert(0, folder)
    entries = importlib.metadata.entry_points(group="launch.plugins")
    for entry in sorted(entries, key=lambda entry: (not _is_ours(entry.value), entry.name)):
        registry.load(entry)
    return registry
