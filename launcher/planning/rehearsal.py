"""Make a template and throw it away, so that `launch plan` can say what it would preload.

Reading a program does not show whether a package imports torch, or where it reads `RANK`.
"""

import dataclasses
import json
import os
import socket
import subprocess
import tempfile
from typing import Any

from launcher.model.plan import RankPlan
from launcher.planning.recipe import Cold, Recipe
from launcher.planning.warm import Order, Preloaded
from launcher.worker.kernel import memory_file

_PATIENCE = 120  # a first import from a shared disk can be very slow


def rehearse(recipe: Recipe, rank: RankPlan, order: Order, run_dir: str) -> Preloaded | None:
    """None if an import takes too long. The recipe must have been scanned, which proves that its
    Python would not go on to run the program."""
    # An import may make a folder that a variable names, and there is no run directory yet.
    with tempfile.TemporaryDirectory(prefix="launch-plan-") as scratch:
        env = {name: value.replace(run_dir, scratch) for name, value in recipe.env.items()}
        recipe = dataclasses.replace(recipe, env=env)
        while True:
            try:
                reply = _last_word(recipe, rank, order)
            except TimeoutError:
                return None
            if preloaded := order.take(reply):
                return preloaded


def _last_word(recipe: Recipe, rank: RankPlan, order: Order) -> dict[str, Any]:
    link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.settimeout(_PATIENCE)
    with link, open(memory_file("launch-warm"), "w") as file, open(os.devnull, "w") as nowhere:
        json.dump(order.content(), file)
        file.seek(0)
        socket.send_fds(link, [b"order"], [file.fileno(), nowhere.fileno()])
        with theirs:
            template = subprocess.Popen(
                recipe.command_for(rank),
                env=recipe.env | {"LAUNCH_TEMPLATE": str(theirs.fileno())},
                cwd=recipe.cwd,
                stdin=subprocess.DEVNULL,
                stdout=nowhere,
                stderr=nowhere,
                pass_fds=[theirs.fileno()],
            )
        try:
            return _receive(link)
        finally:
            template.kill()
            template.wait()


def _receive(link: socket.socket) -> dict[str, Any]:
    try:
        while data := link.recv(1 << 18):
            message: dict[str, Any] = json.loads(data)
            if message["type"] != "progress":
                return message
    except ConnectionError:
        pass  # it has exited without reading its order
    raise Cold("the template process failed (it exited)")
