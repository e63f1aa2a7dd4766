"""framework=none"""

from collections.abc import Iterator

from launcher.hookspecs import Config, Framework, Provider, hookimpl


class Plain(Framework):
    name = "none"
    summary = "Any program: ranks get torchrun's variables, and no library is observed."

    def cautions(self, config: Config) -> Iterator[str]:
        if config.timeouts.hang:
            yield (
                "with framework=none, collectives are not observed, so timeouts.hang cannot work. "
                "timeouts.silence ends a job that has gone quiet."
            )


@hookimpl
def launch_providers() -> list[Provider]:
    return [Plain()]
