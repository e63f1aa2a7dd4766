"""Write down all that a program could notice of its imports. See test_vouched.py."""

import json
import logging
import os
import re
import signal
import sys
import threading
import types
import warnings

GENERATOR_STATES = {
    "Random": lambda generator: generator.getstate(),
    "RandomState": lambda generator: generator.get_state()[1].tolist(),
    "Generator": lambda generator: (
        generator.get_state().tolist()
        if hasattr(generator, "get_state")
        else generator.bit_generator.state
    ),
}


def describe(value, depth=2):
    """Plain data and the state of a generator in full; of anything else, its type."""
    kind = type(value)
    if kind in (str, bytes, int, float, bool, type(None)) or issubclass(kind, os.PathLike):
        return re.sub(
            r"0x[0-9a-f]{6,}",
            "0x",
            hex(value) + "." if kind is int and value > 2**999 else repr(value),
        )[:2000]
    if kind.__name__ in GENERATOR_STATES and re.match("random|numpy|torch", kind.__module__):
        return f"generator {hash(repr(GENERATOR_STATES[kind.__name__](value)))}"
    if depth and kind in (list, tuple):
        return [describe(each, depth - 1) for each in value[:50]]
    if depth and kind is dict:
        return {key: describe(each, depth - 1) for key, each in value.items() if type(key) is str}
    if depth and kind is types.FunctionType:
        return describe((value.__defaults__, value.__kwdefaults__))
    return kind.__qualname__


def of_modules():
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType) and not name.startswith("_launch"):
            for key, value in list(object.__getattribute__(module, "__dict__").items()):
                if key not in ("__builtins__", "__doc__"):
                    yield f"{name}.{key}", describe(value)


def of_the_process():
    yield (
        "variables",
        {
            k: v
            for k, v in os.environ.items()
            if not re.match("LAUNCH_|MASTER_PORT|TORCH(ELASTIC|_FR|_NCCL)_", k)
        },
    )
    yield "warnings", list(map(repr, warnings.filters))
    yield "signals", [describe(signal.getsignal(number)) for number in range(1, 32)]
    yield "threads", [thread.name for thread in threading.enumerate()]
    yield (
        "finders",
        [
            type(finder).__name__
            for finder in sys.meta_path
            if "_launch" not in type(finder).__module__
        ],
    )
    for name, logger in [("", logging.root), *logging.root.manager.loggerDict.items()]:
        if isinstance(logger, logging.Logger):
            yield (
                f"logger {name}",
                repr((logger.level, logger.disabled, logger.propagate, logger.handlers)),
            )


def write():
    portrait = dict([*of_modules(), *of_the_process()])
    with open(os.path.join(os.environ["LAUNCH_RANK_DIR"], "portrait.json"), "w") as file:
        json.dump(portrait, file)
