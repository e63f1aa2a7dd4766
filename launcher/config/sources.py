"""Where Hydra finds configs: conf/, recipes, the user's files, and what plugins provide.

Hydra's public `compose` keeps its state in singletons and reads YAML its own way. Giving its
defaults-list engine this repository instead lets us run inside a program that uses Hydra itself,
and lets errors point at a line.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from launcher.config import yamlfile
from launcher.config.yamlfile import Document
from launcher.errors import LaunchError, suggest
from launcher.model import schema
from launcher.model.schema import GROUPS
from launcher.registry import Registry

CONF = Path(__file__).parent.parent / "conf"
JOB_FILE = "file"  # the group under which a file named on the command line is mounted


def recipes(registry: Registry, searched: Sequence[Path] = ()) -> dict[str, Path]:
    """By name. The user's hide a plugin's, which hide ours."""
    folders = [CONF / "recipe", *registry.recipe_dirs(), Path("recipes")]
    folders += [each / name for each in reversed(searched) for name in ("recipes", "recipe")]
    return {
        path.relative_to(folder).with_suffix("").as_posix(): path
        for folder in folders
        for pattern in ("*.yml", "*.yaml")
        for path in sorted(folder.rglob(pattern))
    }


def is_of_a_section(document: Document, section: str) -> bool:
    """Whether a file like topology/big.yaml has that section's keys, as is usual with Hydra."""
    kind = schema.sections().get(section)
    keys = document.data.keys() - {"defaults"}
    return kind is not None and section not in GROUPS and bool(keys & schema.keys(kind).keys())


class Repository(ConfigRepository):
    def __init__(self, registry: Registry, job_file: Path | None, searched: Sequence[Path]) -> None:
        """`searched` are the user's folders, which have a folder for each group."""
        self.searched = searched
        self.sources = []
        self.registry = registry
        self.job_file = job_file
        self.documents: dict[str, Document] = {}
        self.loads = 0

    def group_exists(self, config_path: str) -> bool:
        return config_path in (*GROUPS, "recipe", JOB_FILE)

    def config_exists(self, config_path: str) -> bool:
        return self.load_config(config_path) is not None

    def get_group_options(
        self, group_name: str, results_filter: ObjectType | None = ObjectType.CONFIG
    ) -> list[str]:
        return []  # a missing config is reported by `find`, before Hydra asks

    def load_config(self, config_path: str) -> ConfigResult:
        self.loads += 1
        if self.loads > 500:
            raise LaunchError(f"{config_path} includes itself through `defaults`. Break the loop.")
        if config_path not in self.documents:
            self.documents[config_path] = self.find(config_path)
        document = self.documents[config_path]
        defaults = document.data.get("defaults") or []
        if not isinstance(defaults, list):
            raise LaunchError(f"{document.origins['defaults']}: `defaults` takes a list.")
        if config_path != "config":
            self.check_defaults(defaults, document)
        header = re.search(r"^#\s*@package\s+(\S+)", document.text, re.MULTILINE)
        own_group = config_path.partition("/")[0] in GROUPS
        package: Any = header[1] if header else None if own_group else "_global_"
        section = config_path.removeprefix(f"{JOB_FILE}/").partition("/")[0]
        if not header and is_of_a_section(document, section):
            package = f"_global_.{section}"
        return ConfigResult(
            provider="launch",
            path=config_path,
            config=OmegaConf.create(),
            header={"package": package},
            defaults_list=self._create_defaults_list(config_path, OmegaConf.create(defaults)),
        )

    def check_defaults(self, defaults: list[Any], document: Document) -> None:
        """Read `- accelerator: cpu` as the `- override /accelerator: cpu` that it has to mean."""
        for index, entry in enumerate(defaults):
            if not isinstance(entry, dict) or len(entry) != 1:
                continue
            ((key, choice),) = entry.items()
            group = key.removeprefix("override ").lstrip("/")
            if group in GROUPS:
                try:
                    if not self.users_file(f"{group}/{choice}"):
                        self.registry.check(group, str(choice))
                except LaunchError as error:
                    raise LaunchError(f"{document.origins[f'defaults[].{key}']}: {error}") from None
                defaults[index] = {f"override /{group}": choice}
            elif group == "recipe":
                defaults[index] = {"/recipe": choice}
        defaults.sort(key=lambda entry: "override /" in str(entry))  # Hydra wants those last

    def users_file(self, name: str) -> Path | None:
        folders = [*([self.job_file.parent] if self.job_file else []), *self.searched]
        paths = (folder / f"{name}{end}" for folder in folders for end in (".yaml", ".yml"))
        return next(filter(os.path.isfile, paths), None)

    def find(self, config_path: str) -> Document:
        group, _, name = config_path.partition("/")
        name = re.sub(r"\.ya?ml$", "", name)
        if group in GROUPS and (own := self.users_file(f"{group}/{name}")):
            document = yamlfile.read(own)
            document.data.setdefault("name", name)
            return document
        if group in GROUPS:
            self.registry.check(group, name)
            path = CONF / group / f"{name}.yaml"
            return yamlfile.read(path) if path.exists() else Document({"name": name})
        if group == "recipe":
            known = recipes(self.registry, self.searched)
            if name not in known:
                raise LaunchError(f"there is no recipe named {name}. {suggest(name, known)}")
            return yamlfile.read(known[name])
        if config_path == "config":
            return yamlfile.read(CONF / "config.yaml")
        if self.job_file and group == JOB_FILE:
            found = self.job_file if name == "_job_" else self.users_file(name)
            return yamlfile.read(found or self.job_file.parent / f"{name}.yaml")
        raise LaunchError(f"`defaults` names {config_path}, which does not exist. Remove it.")
