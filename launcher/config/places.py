"""Where the user's own defaults are."""

import os
from pathlib import Path


def user_defaults() -> Path:
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(home, "launch", "defaults.yaml")
