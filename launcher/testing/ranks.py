"""Runs in each rank: a pytest session that runs the tests that it is told to."""

import contextlib
import importlib
import itertools
import json
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from launcher.registry import installed
from launcher.testing import case
from launcher.testing.plugin import RANK_PLUGIN, identify


def _torch() -> Callable[[], None]:
    """Returns what gives each test a process group of its own."""
    torch, dist = map(importlib.import_module, ("torch", "torch.distributed"))
    store, rank, size = next(dist.rendezvous("env://"))
    kind = installed().accelerator(os.environ["LAUNCH_ACCELERATOR"]).device_type
    numbers = itertools.count()
    if kind == "npu":
        importlib.import_module("torch_npu")
    if kind in ("cuda", "npu"):
        devices = getattr(torch, kind)
        devices.set_device(int(os.environ["LOCAL_RANK"]) % devices.device_count())

    def renew() -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
        own = dist.PrefixStore(f"test{next(numbers)}", store)
        backend = {"cuda": "cpu:gloo,cuda:nccl", "npu": "hccl"}.get(kind, "gloo")
        dist.init_process_group(backend, store=own, rank=rank, world_size=size)

    return renew


def _jax() -> Callable[[], None]:
    importlib.import_module("jax").distributed.initialize()
    return lambda: None  # JAX can be initialised only once


class _Rank:
    __name__ = RANK_PLUGIN

    def __init__(self, settings: dict[str, Any], renew: Callable[[], None]) -> None:
        self.settings, self.renew = settings, renew
        self.stdout = sys.stdout
        self.reports: list[pytest.TestReport] = []
        self.problems: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        # These are the business of the session that started us.
        off = {"xmlpath": None, "numprocesses": 0, "dist": "no", "usepdb": False, "lf": False}
        off |= {"stepwise": False, "log_file": os.devnull, "maxfail": 0, "cacheclear": False}
        off["basetemp"] = os.path.join(self.settings["folder"], os.environ["RANK"])
        vars(config.option).update({k: v for k, v in off.items() if hasattr(config.option, k)})

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        wanted = (Path(file).is_relative_to(collection_path) for file in self.settings["files"])
        return None if any(wanted) else True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.problems += [report.longreprtext] * report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        sys.stdout = self.stdout
        items = {tuple(identify(item)): item for item in session.items}
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(os.path.join(self.settings["folder"], "s"))
            for line in link.makefile("rb"):
                order = json.loads(line)
                if tuple(order["test"]) not in items:
                    raise SystemExit(
                        f"this rank did not collect {'::'.join(order['test'])}; do its parameters "
                        f"differ between processes? {' '.join(self.problems)}"
                    )
                item, follows = (
                    items[tuple(order["test"])],
                    items.get(tuple(order["follows"] or ())),
                )
                self.reports.clear()
                self.renew()
                item.ihook.pytest_runtest_protocol(item=item, nextitem=follows)
                link.sendall(json.dumps(self.result(session.config), default=str).encode() + b"\n")
        return True

    def result(self, config: pytest.Config) -> dict[str, Any]:
        def state(report: pytest.TestReport) -> str:
            if report.failed:  # whether a strict xfail has passed is known only with all ranks in
                return "passed" if report.longreprtext.startswith("[XPASS(strict)]") else "failed"
            return "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome

        order = ("failed", "xfailed", "skipped", "passed")
        report = min(self.reports, key=lambda each: (order.index(state(each)), each.when != "call"))
        crash = getattr(report.longrepr, "reprcrash", None)
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        return {
            "rank": int(os.environ["RANK"]),
            "state": state(report),
            "place": crash and [crash.path, crash.lineno],
            "message": crash.message if crash else reason,
            "text": reason,
            "report": config.hook.pytest_report_to_serializable(config=config, report=report),
        }


def main(settings: dict[str, Any]) -> None:
    case.in_rank = True
    sys.path.pop(0)  # this script's folder
    start = {"torch": _torch, "jax": _jax}.get(settings["framework"])
    plugin = _Rank(settings, start() if start else lambda: None)
    arguments = ["-p", "no:faulthandler", *settings["arguments"]]
    arguments.insert(arguments.index("--") if "--" in arguments else len(arguments), "--capture=no")
    # pytest's own progress goes nowhere, and the tests' output to this rank's logs.
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        code = pytest.main(arguments, plugins=[plugin])
    if settings["framework"] == "torch" and sys.modules["torch.distributed"].is_initialized():
        sys.modules["torch.distributed"].destroy_process_group()
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise SystemExit(f"pytest could not run in this rank: {code!r}")
