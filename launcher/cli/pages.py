"""Where the commands that make a web page put it."""

from pathlib import Path

from launcher.errors import LaunchError
from launcher.runs.directory import RunDir


def save_page(text: str, run: RunDir, name: str, asked: str | None) -> Path:
    """At the path that was `asked` for, or else in the run directory. If the script has a file of
    that name there, the page gets another name."""
    data, target = text.encode(errors="replace"), Path(asked or run.path / name)
    try:
        if asked:
            target.write_bytes(data)
        while not asked and not run.show(target.name, data):
            target = target.with_name(f"launch-{target.name}")
    except OSError as error:
        raise LaunchError(f"cannot write {target}: {error.strerror}. Name another file.") from None
    return target
