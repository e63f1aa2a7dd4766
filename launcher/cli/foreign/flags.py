"""Collect Accelerate's or DeepSpeed's flags from a command line, and turn them into overrides."""

from launcher.cli import torchrun
from launcher.cli.foreign import accelerate, deepspeed, known
from launcher.config.interpolate import escape
from launcher.config.overrides import Override
from launcher.errors import LaunchError, is_a_slip_for

_TOOLS = {known.ACCELERATE: accelerate.translate, known.DEEPSPEED: deepspeed.translate}


class Flags:
    def __init__(self) -> None:
        self.tool = ""
        self.given: dict[str, str] = {}
        self.on_backend: dict[str, list[Override]] = {}
        """After `translate`: overrides that hold only where the other launcher would have run."""

    def take(self, words: list[str], ours: tuple[str, ...]) -> None:
        """Remove one flag, with its value, from the front. Any that we do not take is refused."""
        spelt, equals, value = words.pop(0).partition("=")
        name = spelt
        if spelt.startswith("--"):
            name = spelt[2:].replace("-", "_")
        name = known.ALIASES.get(name) or known.ALIASES.get(f"--{name}", name)
        tool = next((each for each in _TOOLS if name in known.taken(each)), None)
        if tool is None:
            raise _refusal(spelt, name, ours)
        if self.tool not in ("", tool):
            raise LaunchError(
                f"{spelt} is {tool}'s flag, and --{next(iter(self.given))} is {self.tool}'s. "
                "Use the flags of one of them."
            )
        if name in known.SWITCHES[tool]:
            if equals:
                raise LaunchError(f"{spelt} takes no value. Write it alone.")
        elif not equals:
            if not words or words[0].startswith("--"):
                raise LaunchError(f"{spelt} needs a value. Put one after it.")
            value = words.pop(0)
        self.tool, self.given[name] = tool, value

    def translate(
        self, shared: torchrun.Flags, command: list[str]
    ) -> tuple[list[Override], list[str]]:
        """`shared` has the flags of the same command line that torchrun knows."""
        for name in shared.given:
            if name.replace("-", "_") not in known.SHARED_WITH_TORCHRUN[self.tool]:
                raise LaunchError(
                    f"--{name} is not a flag of {self.tool}, and --{next(iter(self.given))} is. "
                    "Use the flags of one launcher, and overrides such as restart.max=3 for the "
                    "rest."
                )
        found = _TOOLS[self.tool](self.given, shared.given, shared.environ, command)
        as_torchrun = torchrun.Flags(shared.environ)
        as_torchrun.inherited = {}
        as_torchrun.given = found.torchrun
        if found.is_torchruns_command:
            overrides, command = as_torchrun.translate(command)
        else:
            overrides, program = as_torchrun.translate(command[:1])
            command = [*program, *found.first_arguments, *command[1:]]
        overrides += [Override(key, value) for key, value in found.keys.items()]
        self.on_backend = {found.keys.get("backend", "local"): _setting(found.first_devices)}
        return overrides + _setting(found.variables), command


def _setting(variables: dict[str, str]) -> list[Override]:
    return [Override(f"job.env.{name}", escape(value)) for name, value in variables.items()]


def _refusal(spelt: str, name: str, ours: tuple[str, ...]) -> LaunchError:
    if refused := known.refusal(name):
        tool, instead = refused
        return LaunchError(f"{spelt} is a flag of {tool} that launch does not take. {instead}")
    theirs = [f"--{flag}" for tool in _TOOLS for flag in known.taken(tool)]
    torchruns = [f"--{flag}" for flag in torchrun.FLAGS]
    hint = "A program's own flags go after its name."
    for flag in (*ours, *torchruns, *theirs):
        if is_a_slip_for(spelt.replace("_", "-"), flag.replace("_", "-")):
            hint = f"Did you mean {flag}?"
            break
    return LaunchError(f"there is no flag {spelt}. {hint}")
