"""Where uv's own words end in a `uv run` command, and which of them warm start can keep."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# A test checks these against the installed uv. Any other option means a cold start.
_SWITCHES = """
    --active --all-extras --all-groups --all-packages --compile-bytecode --exact --frozen --locked
    --managed-python --module --native-tls --no-active --no-binary --no-build --no-build-isolation
    --no-config --no-default-groups --no-dev --no-editable --no-env-file --no-index
    --no-managed-python --no-progress --no-project --no-python-downloads --no-sources --no-sync
    --offline --only-dev --quiet --refresh --script --system-certs --upgrade --verbose -U -m -q -qq
    -s -v -vv
"""
_TAKE_A_VALUE = """
    --allow-insecure-host --cache-dir --color --config-file --config-setting --default-index
    --directory --env-file --exclude-newer --extra --extra-index-url --find-links --group --index
    --index-strategy --index-url --keyring-provider --link-mode --no-extra --no-group --only-group
    --package --prerelease --project --python --resolution -C -f -i -p
"""
SWITCHES, TAKE_A_VALUE = frozenset(_SWITCHES.split()), frozenset(_TAKE_A_VALUE.split())
_TEMPORARY = ("--isolated", "--with", "--with-editable", "--with-requirements", "-w")


@dataclass(frozen=True)
class UvRun:
    words: tuple[str, ...]
    """The whole command."""
    first_word: int
    """Where the program starts."""
    options: dict[str, str]
    """uv's options, with the last value of each, or "" for a switch."""
    unknown: str | None = None
    """An option that we could not read past. The other fields then stop short of it."""

    @property
    def program(self) -> tuple[str, ...]:
        return self.words[self.first_word :]

    @property
    def env_files(self) -> list[str]:
        own = self.words[: self.first_word]
        files = []
        for word, following in zip(own, (*own[1:], ""), strict=True):
            name, equals, value = word.partition("=")
            if name == "--env-file":
                files.append(value if equals else following)
        return files

    @property
    def is_module(self) -> bool:
        return "-m" in self.options or "--module" in self.options

    @property
    def is_script(self) -> bool:
        if "-s" in self.options or "--script" in self.options:
            return True
        return not self.is_module and self.program[0].endswith(".py")

    def folder(self, cwd: str) -> str:
        """Where the program runs, if uv is started in `cwd`."""
        return os.path.join(cwd, self.options.get("--directory", ""))

    def refusal(self, varying: Iterable[str]) -> str | None:
        """Why one answer from uv cannot serve all ranks. `varying` variables differ among them."""
        if self.unknown in _TEMPORARY:
            return f"`uv run {self.unknown}` gives each process a temporary environment of its own"
        if self.unknown:
            return f"it is not known what `uv run {self.unknown}` does for each process"
        if not self.program:
            return "`uv run` is given no program"
        for name in varying:
            if name.startswith("UV_"):
                return f"{name} is read by uv, and differs between ranks"
        return None


def parse(words: Sequence[str]) -> UvRun | None:
    """None unless the command is `uv run`."""
    if os.path.basename(words[0]) != "uv":
        return None
    options: dict[str, str] = {}
    index, has_run = 1, False
    while index < len(words):
        word = words[index]
        name, equals, value = word.partition("=")
        if word == "run" and not has_run:
            has_run = True
        elif word == "--":
            index += 1
            break
        elif not word.startswith("-"):
            break
        elif word in SWITCHES:
            options[word] = ""
        elif name in TAKE_A_VALUE and equals:
            options[name] = value
        elif name in TAKE_A_VALUE and index + 1 < len(words):
            index += 1
            options[name] = words[index]
        else:
            return UvRun(tuple(words), index, options, name) if "run" in words else None
        index += 1
    return UvRun(tuple(words), index, options) if has_run else None
