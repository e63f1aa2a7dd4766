"""Import this first, and torch or JAX behaves as a release in which NEXT_RELEASE has been changed.

rename NAME             in all of the library's Python
rename CLASS.NAME       the same, and in that class of torch's C++
remove NAME             a function of torch's C++ that its Python does not need
return NAME TEXT        that function returns this text
"""

import functools
import os
import re
import sys
from importlib.machinery import SourceFileLoader

action, target, *text = os.environ["NEXT_RELEASE"].split(" ", 2)
*owners, name = target.split(".")
usual_code = SourceFileLoader.get_code


def change_native_code():
    owner = functools.reduce(getattr, owners, sys.modules["torch._C._distributed_c10d"])
    if action == "rename" and owners:
        setattr(owner, f"{name}_2", vars(owner)[name])
    if action == "return":
        setattr(owner, name, lambda *args, **kwargs: text[0].encode())
    elif action == "remove" or owners:
        delattr(owner, name)


def get_code(loader, module):
    if module == "torch.distributed.distributed_c10d":
        change_native_code()
    if action == "rename" and module.partition(".")[0] in ("torch", "jax"):
        source, count = re.subn(rf"\b{name}\b", f"{name}_2", loader.get_source(module))
        if count:
            return loader.source_to_code(source, loader.path)
    return usual_code(loader, module)


SourceFileLoader.get_code = get_code
