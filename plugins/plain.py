"""framework=none"""

from launcher.hookspecs import Framework, Provider, hookimpl


class Plain(Framework):
    name = "none"
    summary = "Any program: ranks get torchrun's variables, and no library is observed."


@hookimpl
def launch_providers() -> list[Provider]:
    return [Plain()]
