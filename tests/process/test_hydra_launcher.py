"""`hydra/launcher=launch`, with apps that know nothing of it."""

import json
import signal
import sys
from pathlib import Path

import pytest
import yaml
from harness import line_of, wait_until

APP = """\
import os, signal, sys, time
import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
OmegaConf.register_new_resolver("twice", lambda x: 2 * x)

@hydra.main(config_path=".", config_name="app", version_base=None)
def main(cfg):
    folder = HydraConfig.get().runtime.output_dir
    with open(f"{folder}/rank{os.environ.get('RANK')}", "w") as file:
        file.write(f"{cfg.double} {cfg.stamp} {os.environ.get('CUDA_VISIBLE_DEVICES')}")
    while cfg.hold and not os.path.exists("go"):
        time.sleep(0.05)
    assert cfg.x != 13, "unlucky"
    return (cfg.x - 2) ** 2 + 100 * int(os.environ.get("RANK", 0))

main()
print("ours:", [name for name in sys.modules if name.partition(".")[0] == "launcher"])
"""
LIGHTNING = """
import hydra, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.layer = lr, torch.nn.Linear(2, 1)
    def training_step(self, batch):
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

@hydra.main(config_path=".", config_name="app", version_base=None)
def main(cfg):
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=2, logger=False, enable_checkpointing=False)
    trainer.fit(Model(cfg.x), torch.utils.data.DataLoader(torch.ones(8, 2)))
    return torch.tensor(10.0 * trainer.world_size + trainer.global_rank)

if __name__ == "__main__":
    main()
"""
TWO = "hydra.launcher.topology.processes_per_node=2"
OPTUNA = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=2"]


@pytest.fixture
def sweep(launch):
    launch.write("app.py", APP)
    launch.write("app.yaml", "x: 1\nhold: false\ndouble: ${twice:${x}}\nstamp: ${now:%f}\n")

    def start(*words, **options):
        command = [sys.executable, "app.py", "--multirun", "hydra/launcher=launch", *words]
        return launch.spawn(command, **options)

    return start


def written(pattern):
    return [path.read_text().split() for path in sorted(Path().glob(pattern))]


def test_ranks_share_hydras_folder_and_a_failed_trial_shows_its_verdict(sweep):
    run = sweep(TWO, "x=3,13").wait(1)
    first, second = written("multirun/*/*/0/rank?")
    assert first == second and first[0] == "6"
    (overrides,) = Path().glob("multirun/*/*/0/.hydra/overrides.yaml")
    assert yaml.safe_load(overrides.read_text()) == ["x=3"]
    assert f"app.py:{line_of('app.py', 'unlucky')}" in run.err and "trial #1" in run.err
    assert '"import hydra"' in next(Path().glob("runs/app-*/events.jsonl")).read_text()  # preloaded


def test_the_hydra_plugin_imports_nothing_until_it_is_chosen(launch, sweep):
    assert "ours: []" in launch.spawn([sys.executable, "app.py", "-m"]).wait(0).out


def test_overrides_of_a_hydra_trial_may_refer_to_its_config(sweep):
    sweep("x=4", "+y=${x}", "hydra.sweep.subdir=${hydra.job.num}_${y}").wait(0)
    assert written("multirun/*/*/0_4/rank0")[0][0] == "8"


def test_a_hydra_trial_runs_one_call_and_leaves_other_apps_their_own_sweeps(launch, sweep):
    header = "import hydra, subprocess, sys\ndef note(text): open('calls', 'a').write(text + ' ')\n"
    app = "@hydra.main(version_base=None)\ndef {0}(cfg): {1}\n{0}()\n"
    inner = "subprocess.run([sys.executable, 'inner.py', '-m', '+s=1,2'], check=True)"
    launch.write("inner.py", header + app.format("main", "note(f'inner{cfg.s}')"))
    launch.write(
        "app.py",
        header + app.format("main", f"note('main'), {inner}") + app.format("last", "note('last')"),
    )
    sweep().wait(0)
    assert Path("calls").read_text() == "main inner1 inner2 last "


def test_a_hydra_trial_whose_call_is_never_made_is_no_success(launch, sweep):
    app = """
        import os, hydra
        @hydra.main(version_base=None)
        def main(cfg): open(stage, "w")
        for stage in "ab":
            if not os.path.exists(stage): main()
    """
    launch.write("app.py", app)
    assert "must make the same calls" in sweep().wait(1).err


def test_a_hydra_folder_outside_the_project_comes_back_from_a_host(sweep, here, tmp_path_factory):
    where = [f"hydra.launcher.{word}" for word in here("a")]
    sweep(*where, f"hydra.sweep.dir={tmp_path_factory.mktemp('outside')}", "x=4").wait(0)
    assert written("runs/*/multirun/0/rank0")[0][0] == "8"


def test_a_value_that_cannot_be_loaded_does_not_fail_a_hydra_sweep(launch, sweep):
    value = "type('Odd', (), {'__reduce__': lambda self: (int, ('x',))})()"
    launch.write("app.py", f"import hydra\nhydra.main(version_base=None)(lambda cfg: {value})()")
    assert "gives the sweeper None" in sweep().wait(0).err


def test_a_bad_key_of_the_hydra_launcher_is_one_message(sweep):
    run = sweep("hydra.launcher.topology.node=2").wait(1)
    assert "Did you mean topology.nodes?" in run.err and "Traceback" not in run.err
    assert not Path("runs").exists()


def test_detached_hydra_trials_go_on_with_devices_of_their_own(launch, sweep):
    words = "hydra.launcher.backend.detach=true", "hydra.launcher.accelerator=cuda"
    words += ("hydra.launcher.topology.processes_per_node=1",)
    run = sweep(*words, "x=1,2", "hold=true", env=launch.fake_gpus()).wait(0)
    wait_until(lambda: sum(map(bool, written("multirun/*/*/?/rank0"))) == 2)
    Path("go").touch()
    launch.cli("wait", run.out.splitlines()[0])
    assert len({each[2] for each in written("multirun/*/*/?/rank0")}) == 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_hydra_trials_end_with_the_app(launch, sweep, number):
    run = sweep("x=1,2", "hold=true")
    wait_until(lambda: written("multirun/*/*/0/rank0"))
    run.send(number)
    assert run.wait().code
    wait_until(lambda: not launch.processes())
    (report,) = Path("runs").glob("*/report.json")
    assert json.loads(report.read_text())["state"] == "cancelled"


@pytest.mark.slow
@pytest.mark.parametrize("is_remote", [False, True])
def test_optuna_gets_the_value_of_rank_0(sweep, here, is_remote):
    pytest.importorskip("optuna")
    where = [f"hydra.launcher.{word}" for word in here("a", "b")] if is_remote else [TWO]
    sweep(*where, *OPTUNA, "x=choice(4,5)").wait(0)
    (file,) = Path().glob("multirun/*/*/optimization_results.yaml")
    best = yaml.safe_load(file.read_text())
    assert best["best_value"] == (best["best_params"]["x"] - 2) ** 2
    assert len(written("runs/*/" * is_remote + "multirun/*/*/?/rank?")) == 4


@pytest.mark.slow
def test_optuna_cannot_detach(sweep):
    pytest.importorskip("optuna")
    run = sweep("hydra.launcher.backend.detach=true", *OPTUNA, "x=choice(4,5)").wait(1)
    assert "cannot detach" in run.err and not Path("runs").exists()


@pytest.mark.slow
def test_optuna_searches_over_a_lightning_app(launch, sweep):
    pytest.importorskip("optuna")
    launch.write("app.py", LIGHTNING)
    sweep(TWO, *OPTUNA, "hydra.sweeper.n_trials=1", "x=interval(0.01,0.1)").wait(0)
    (file,) = Path().glob("multirun/*/*/optimization_results.yaml")
    assert yaml.safe_load(file.read_text())["best_value"] == 20
