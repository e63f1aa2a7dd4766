"""The pytest plugin. The rest of the launcher is imported only once a test asks for ranks."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from launcher.testing.pool import Pools  # noqa: F401 (it is used, in quotes)

RANK_PLUGIN = "launch-rank"
_POOLS = pytest.StashKey["Pools"]()
_REPORT = pytest.StashKey[dict[str, Any]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "distributed(processes=2, framework=None, recipe=None, overrides=(), timeout=300, "
        "raises=None): run the test in that many ranks, with the process group ready",
    )


def pytest_unconfigure(config: pytest.Config) -> None:
    if _POOLS in config.stash:
        config.stash[_POOLS].close()


@pytest.fixture
def rank(request: pytest.FixtureRequest) -> int:
    """This process's rank, in a test marked `distributed`."""
    if not request.config.pluginmanager.has_plugin(RANK_PLUGIN):
        pytest.fail("the rank fixture needs @pytest.mark.distributed", pytrace=False)
    return int(os.environ["RANK"])


def identify(item: pytest.Item) -> list[str]:
    """The same in every process, whatever its root directory."""
    above = (pytest.Session, pytest.Directory, pytest.File)
    return [
        str(item.path),
        *(node.name for node in item.listchain() if not isinstance(node, above)),
    ]


def _request(item: pytest.Item | None) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    marker = item.get_closest_marker("distributed") if item else None
    if marker:
        return marker.args, dict(marker.kwargs)
    from_class = getattr(getattr(item, "cls", None), "_distributed", None)
    return ((), from_class(getattr(item, "originalname", ""))) if from_class else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(
    item: pytest.Item, nextitem: pytest.Item | None
) -> Generator[None, object, object]:
    request = _request(item)
    if request and not item.config.pluginmanager.has_plugin(RANK_PLUGIN):
        # Fixtures belong to the ranks. Here the test only goes through pytest's motions, which is
        # what makes skip marks, -x, JUnit output and xdist work as they always do.
        follows = nextitem if _request(nextitem) == request else None
        vars(item).update(
            setup=lambda: None,
            teardown=lambda: None,
            runtest=lambda: _run_in_ranks(item, request, follows),
        )
    return (yield)


def _run_in_ranks(item: pytest.Item, request: Any, follows: pytest.Item | None) -> None:
    from launcher.testing.pool import Pools

    config = item.config
    if _POOLS not in config.stash:
        files = {str(each.path) for each in item.session.items if _request(each)}
        invoked = config.invocation_params
        config.stash[_POOLS] = Pools([*map(str, invoked.args)], str(invoked.dir), files)
    outcome = config.stash[_POOLS].run(
        identify(item), identify(follows) if follows else None, *request
    )
    if outcome.report:
        item.stash[_REPORT] = outcome.report
    for title, text in outcome.output:
        item.add_report_section("call", title, text)
    if outcome.state == "skipped":
        pytest.skip(outcome.text)
    if outcome.state == "xfailed":
        pytest.xfail(outcome.text)
    if outcome.state == "failed":
        pytest.fail(outcome.text, pytrace=False)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.when == "call" and _REPORT in item.stash:
        config, data = item.config, item.stash[_REPORT]
        del item.stash[_REPORT]
        theirs = config.hook.pytest_report_from_serializable(config=config, data=data)
        report.outcome, report.longrepr = theirs.outcome, theirs.longrepr
        if isinstance(report.longrepr, list):  # a skip's place and reason, after JSON
            report.longrepr = tuple(report.longrepr)
        elif hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("distributed", data["who"])
        vars(report).pop("wasxfail", None)
        vars(report).update({key: data[key] for key in ("wasxfail",) if key in data})
        report.sections += theirs.sections
        report.user_properties += [tuple(pair) for pair in theirs.user_properties]
    return report
