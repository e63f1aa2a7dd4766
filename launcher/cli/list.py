"""`launch list`"""

from pathlib import Path

from launcher.cli.parsers import Parser
from launcher.config.sources import recipes
from launcher.present.tables import show
from launcher.registry import installed


def summary(recipe: Path) -> str:
    """Its first comment."""
    try:
        with recipe.open(encoding="utf-8-sig", errors="replace") as file:
            lines = [line.strip() for line in file.read(4096).splitlines()]
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    comments = [
        line.lstrip("# ") for line in lines if line.startswith("#") and "@package" not in line
    ]
    return comments[0] if comments else str(recipe)


def main(arguments: list[str]) -> int:
    Parser("list").parse_args(arguments)
    registry = installed()
    known = sorted(recipes(registry).items())
    show(("recipe", ""), [(f"+recipe={name}", summary(path)) for name, path in known])
    print()
    rows = [(f"{each.group}={each.name}", each.summary) for each in registry.all()]
    listeners = registry.manager.hook.launch_event.get_hookimpls()
    rows += [(name, each.summary) for name, each in registry.listeners.items()]
    rows += [(hook.plugin_name, "Listens to job events.") for hook in listeners]
    rows += [(name, f"FAILED TO LOAD: {why}") for name, why in registry.broken.items()]
    show(("plugin", ""), rows)
    return 0
