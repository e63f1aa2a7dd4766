import json
import signal
import sys

import pytest
from harness import SUPPORT

from launcher import elastic


@pytest.mark.slow
def test_the_same_scenarios_give_what_torch_gives(launch):
    script = SUPPORT / "elastic_scenarios.py"
    theirs, ours = (
        launch.spawn([sys.executable, script, module]).wait(0).out.splitlines()
        for module in ("torch.distributed.elastic.multiprocessing", "launcher.elastic")
    )
    assert json.loads(ours[-1]) == json.loads(theirs[-1])
    assert ours[:-1] == theirs[:-1] == ["[job1]:b out"] * 3


def test_ranks_above_nine():
    assert elastic.Std.from_str("12:3") == {12: elastic.Std.ALL}


def test_record(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "error.json")
    with pytest.raises(KeyError):
        elastic.record(lambda: {}["k"])()
    assert elastic.ProcessFailure(0, 1, 1, "error.json").message["message"] == "KeyError: 'k'"


def test_an_error_handler_and_the_types_of_contexts(launch, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "error.json")
    elastic.ErrorHandler().record_exception(KeyError("k"))
    assert elastic.ProcessFailure(0, 1, 1, "error.json").message["message"] == "KeyError: 'k'"
    logs = elastic.DefaultLogsSpecs("logs")
    for entry, kind in ((len, elastic.MultiprocessContext), ("true", elastic.SubprocessContext)):
        context = elastic.start_processes("n", entry, {0: ("x",)}, {0: {}}, logs)
        assert isinstance(context, kind) and not context.wait().is_failed()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"])
def test_a_signal_to_the_parent_leaves_nothing(launch, name):
    code = (
        "from launcher.elastic import *\n"
        "context = start_processes('n', 'sleep', {0: (600,)}, {0: {}}, DefaultLogsSpecs('logs'))\n"
        "print('up', flush=True); context.wait()"
    )
    run = launch.spawn([sys.executable, "-c", code]).until("up")
    run.send(signal.Signals[name])
    assert "SignalException" in run.wait(1).err
