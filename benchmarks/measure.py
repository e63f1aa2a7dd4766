"""What the benchmarks share."""

import contextlib
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

BIN = Path(sys.executable).parent
PROGRAMS = Path(__file__).resolve().parent / "programs"
LAUNCH = [BIN / "launch"]
TORCHRUN = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1"]
ROUNDS = int(os.environ.get("ROUNDS", 3))


class Failed(Exception):
    pass


class Row(NamedTuple):
    what: str
    ours: str
    peer: str
    ratio: str


def output(*command: object, **env: str) -> str:
    done = subprocess.run(
        [*map(str, command)], env=os.environ | env, capture_output=True, text=True
    )
    if done.returncode:
        raise Failed(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def seconds(*command: object, **env: str) -> float:
    start = time.perf_counter()
    output(*command, **env)
    return time.perf_counter() - start


def _measured(contender: Callable[[], float]) -> float:
    """Now and then a gloo rank aborts as it exits, under any launcher. That run does not count."""
    try:
        return contender()
    except Failed as failure:
        print(f"trying again, because {str(failure)[:200]}", file=sys.stderr)
        return contender()


def in_turns(*contenders: Callable[[], float], rounds: int = ROUNDS) -> list[list[float]]:
    """By round. They take turns, so that a change in the machine's load falls on all alike."""
    return [[_measured(contender) for contender in contenders] for _ in range(rounds)]


def medians(*contenders: Callable[[], float], rounds: int = ROUNDS) -> list[float]:
    columns = zip(*in_turns(*contenders, rounds=rounds), strict=True)
    return [statistics.median(column) for column in columns]


def faster(what: str, peer: str, ours: float, theirs: float) -> Row:
    return Row(what, f"{ours:.2f} s", f"{peer} {theirs:.2f} s", f"{theirs / ours:.1f}x faster")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


@contextlib.contextmanager
def running(*command: object, until: str) -> Iterator[tuple[psutil.Popen, str]]:
    """The process, once it has printed `until`, and that line."""
    process = psutil.Popen(
        [*map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    try:
        yield process, next(line for line in process.stdout if until in line)
    finally:
        process.terminate()
        process.communicate()
