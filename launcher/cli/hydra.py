"""Hydra's own flags."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from launcher.errors import LaunchError

_NAMES = {
    "--cfg": "cfg", "-c": "cfg", "--package": "package", "-p": "package",
    "--config-name": "config-name", "-cn": "config-name",
    "--config-dir": "config-dir", "-cd": "config-dir",
    "--config-path": "config-path", "-cp": "config-path",
}  # fmt: skip
FLAGS = (*(name for name in _NAMES if name.startswith("--")), "--resolve")
_USUAL_FOLDERS = (".", "conf", "configs", "config")


@dataclass
class Flags:
    given: dict[str, str] = field(default_factory=dict)

    def take(self, words: list[str]) -> bool:
        """Remove a flag, with its value, from the front. False if it is none of Hydra's."""
        spelt, equals, value = words[0].partition("=")
        if spelt == "--resolve":  # a config is always shown resolved
            return bool(words.pop(0))
        if not (name := _NAMES.get(spelt.replace("_", "-"))):
            return False
        if spelt == "-c" and (value or [*words, ""][1]) not in ("job", "hydra", "all"):
            return False
        if not equals and len(words) < 2:
            example = (
                "job" if name == "cfg" else "NAME" if name in ("package", "config-name") else "DIR"
            )
            raise LaunchError(f"{spelt} needs a value. Write {spelt} {example}.")
        del words[0]
        self.given[name] = value if equals else words.pop(0)
        return True

    @property
    def shows_config(self) -> bool:
        if self.given.get("cfg", "job") not in ("job", "all"):
            raise LaunchError("launch has none of Hydra's own hydra.* keys to show. Use --cfg job.")
        if "package" in self.given and "cfg" not in self.given:
            raise LaunchError("--package picks a section for --cfg to show. Add --cfg job.")
        return "cfg" in self.given

    def folders(self) -> list[Path]:
        """Those that are searched for recipes and for the files of groups."""
        named = {
            flag: self.given[flag] for flag in ("config-path", "config-dir") if flag in self.given
        }
        for flag, folder in named.items():
            if not os.path.isdir(os.path.expanduser(folder)):
                raise LaunchError(f"--{flag} is {folder}, which is not a folder. Name one.")
        return [Path(folder).expanduser() for folder in named.values()]

    def job_file(self) -> Path | None:
        """--config-path alone stands for the config.yaml there, if there is one."""
        name, folders = self.given.get("config-name"), self.folders()
        if name is None and "config-path" not in self.given:
            return None
        places = folders or [*map(Path, _USUAL_FOLDERS)]
        stem = name or "config"
        files = [stem] if stem.endswith((".yaml", ".yml")) else [f"{stem}.yaml", f"{stem}.yml"]
        found = (place / file for place in places for file in files if (place / file).is_file())
        if (path := next(found, None)) or name is None:
            return path
        where = ", ".join(map(str, places))
        raise LaunchError(f"there is no {files[0]} in {where}. Give its folder as --config-path.")
