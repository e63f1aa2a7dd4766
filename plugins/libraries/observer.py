"""Runs in the template: gives each rank its own of what libraries drew when they were imported."""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from launcher.hookspecs import Observer

# `random.Random` objects that were seeded from entropy. Python reseeds its global one itself.
_GENERATORS = {
    "datasets.fingerprint": "fingerprint_rng",
    "diffusers.utils.export_utils": "global_rng",
    "sympy.core.random": "rng _assumptions_rng",
    "trio._core._run": "_r",
}
_SESSION_IDS = ("transformers.utils.hub", "diffusers.utils.hub_utils")


def install(observer: Observer) -> None:
    from .remote_module import GeneratedCode

    GeneratedCode(observer)
    renewals = {
        "logging": _restart_log_clock,
        "multiprocess.process": _renew_authkey,
        "multiprocessing.process": _renew_authkey,
        "numpy.random": _reseed_numpy,
        "sympy.core.symbol": _renew_dummy_numbers,
        "torch": _reseed_torch,
    }
    renewals |= dict.fromkeys(_GENERATORS, _reseed_generators)
    renewals |= dict.fromkeys(_SESSION_IDS, _renew_session_id)

    def renew() -> None:
        for name in renewals.keys() & sys.modules.keys():
            with observer.swallow(Exception):  # another version may keep it elsewhere
                renewals[name](sys.modules[name])

    observer.after_fork.append(renew)
    observer.fork_checks.append(_asked_for_a_gpu)


def _asked_for_a_gpu() -> str | None:
    torch = sys.modules.get("torch")
    for kind in ("cuda", "xpu"):
        if getattr(getattr(torch, kind, None), "_is_in_bad_fork", bool)():
            return f"asks torch for its {kind} devices, which no forked process could then use"
    return None


def _reseed_torch(torch: Any) -> None:
    if torch.default_generator.initial_seed() >= 2**32:  # from entropy; people choose small ones
        torch.default_generator.seed()


def _reseed_numpy(random: Any) -> None:
    generator = random.mtrand._rand._bit_generator
    if generator._seed_seq is not None:  # None once someone has chosen a seed
        random.seed()


def _reseed_generators(module: Any) -> None:
    for name in _GENERATORS[module.__name__].split():
        getattr(module, name).seed()


def _renew_dummy_numbers(symbol: Any) -> None:
    symbol.Dummy._prng.seed()
    symbol.Dummy._base_dummy_index = symbol.Dummy._prng.randint(10**6, 9 * 10**6)


def _renew_session_id(module: Any) -> None:
    module.SESSION_ID = module.uuid4().hex


def _renew_authkey(process: Any) -> None:
    process.current_process().authkey = os.urandom(32)


def _restart_log_clock(logging: Any) -> None:
    """`%(relativeCreated)d` counts from here."""
    logging._startTime = time.time_ns() if isinstance(logging._startTime, int) else time.time()
