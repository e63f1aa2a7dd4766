"""Runs in the template: gives each rank its own folder for the code that torch generates.

Older releases of torch make a temporary folder when `torch.distributed.nn` is imported, write a
module there and import it. If ranks shared that folder, the first to exit would remove it.
"""

from __future__ import annotations

import sys
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from launcher.hookspecs import Observer

_GENERATED = "_remote_module_non_scriptable"


class GeneratedCode:
    def __init__(self, observer: Observer) -> None:
        self.in_template = True
        self.instantiator: Any = None
        self.user: Any = None
        observer.on_import("torch.distributed.nn.jit.instantiator", self.put_off)
        observer.on_import("torch.distributed.nn.api.remote_module", self.remove_folder)
        observer.after_fork.append(self.generate)

    def put_off(self, instantiator: Any) -> None:
        if self.in_template and hasattr(instantiator, "_TEMP_DIR"):
            self.instantiator = instantiator
            sys.modules[_GENERATED] = ModuleType(_GENERATED)

    def remove_folder(self, remote_module: Any) -> None:
        if self.in_template and self.instantiator:
            self.user = remote_module
            del sys.modules[_GENERATED]
            sys.path.remove(self.instantiator._TEMP_DIR.name)
            self.instantiator._TEMP_DIR.cleanup()

    def generate(self) -> None:
        self.in_template = False
        if self.user:
            folder = self.instantiator._TEMP_DIR = self.instantiator.tempfile.TemporaryDirectory()
            self.instantiator.INSTANTIATED_TEMPLATE_DIR_PATH = folder.name
            sys.path.append(folder.name)
            module = self.instantiator.instantiate_non_scriptable_remote_module_template()
            self.user._NON_SCRIPTABLE_REMOTE_MODULE_MODULE = module
