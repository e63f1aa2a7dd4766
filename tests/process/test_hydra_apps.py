"""Where a Hydra app's output goes."""

from pathlib import Path

import pytest
from stand_in_ssh import Project

APP = """
    import os, pathlib, hydra
    from hydra.core.hydra_config import HydraConfig

    @hydra.main(version_base="1.3", config_path=".", config_name="config")
    def main(cfg):
        folder = pathlib.Path(HydraConfig.get().runtime.output_dir)
        model = folder / f"model{os.environ['RANK']}.txt"
        print(str(folder).replace(os.environ["LAUNCH_RUN_DIR"], "RUN"), model.exists())
        model.write_text(str(cfg.lr))
        assert int(os.environ["LAUNCH_ATTEMPT"]) >= cfg.fails

    main()
"""
SWEEP = ["--multirun", "job.arg_style=hydra", "backend.max_parallel=2", "job.args.lr=1,2"]


def write_app(launch, folder=None):
    chosen = f"hydra: {{run: {{dir: '{folder}'}}}}" if folder else ""
    launch.write("config.yaml", f"lr: 0\nfails: 0\n{chosen}")
    return launch.write("app.py", APP)


@pytest.mark.parametrize(
    "folder", [None, "logs/${now:%Y}"], ids=["default", "named_after_the_time"]
)
def test_trials_have_an_output_folder_each(launch, folder):
    launch.cli(*SWEEP, "--", write_app(launch, folder))
    models = Path("logs" if folder else "runs").rglob("model0.txt")
    assert sorted(path.read_text() for path in models) == ["1", "2"]


@pytest.mark.parametrize("where", ["warm", "cold", "ssh"])
def test_ranks_share_one_folder_which_a_restart_and_resume_find_again(launch, where):
    words = [f"job.warm_start={where != 'cold'}", "restart.max=1"]
    if where == "ssh":
        launch = Project(launch)
        words += launch.host
    run = launch(*words, "--", write_app(launch), "fails=1", ranks=2)
    assert "RUN/outputs/app True\n" in (run.log(0, attempt=1), run.log(1, attempt=1))
    launch.cli("resume", run.dir)
    assert run.log(0, attempt=2) == run.log(1, attempt=2) == "RUN/outputs/app True\n"


BY_THE_TIME = "logs/${now:%Y-%m-%d}_${now:%H-%M-%S.%f}"


def test_ranks_and_a_resume_share_an_apps_own_folder_that_is_named_after_the_time(launch):
    run = launch("--", write_app(launch, BY_THE_TIME), ranks=2)
    launch.cli("resume", run.dir)
    (folder,) = Path("logs").resolve().iterdir()
    assert run.log(0, attempt=1) == run.log(1, attempt=1) == f"{folder} True\n"
    assert "named after the time" not in run.err


def test_apps_of_a_shell_script_do_not_share_a_folder_named_after_the_time(launch, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(launch.command).parent), prepend=":")
    app = write_app(launch, BY_THE_TIME)
    launch("--", "sh", "-c", f"python {app} lr=1; python {app} lr=2 hydra.job.name=other")
    assert sorted(path.read_text() for path in Path("logs").rglob("model0.txt")) == ["1", "2"]


def test_with_an_id_of_the_users_a_folder_named_after_the_time_gets_a_remark(launch):
    run = launch("run.id=mine", "--", write_app(launch, BY_THE_TIME), ranks=2)
    assert "named after the time" in run.err


def test_a_folder_that_the_user_or_the_app_chose_is_kept(launch):
    assert (
        launch("--", write_app(launch), "hydra.run.dir=mine").log()
        == f"{launch.folder}/mine False\n"
    )
    said = launch.cli(*SWEEP, "--", write_app(launch, "fixed")).err
    assert Path("fixed/model0.txt").exists() and "every trial write to fixed" in said


def test_each_app_of_a_shell_script_has_its_own_folder(launch, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(launch.command).parent), prepend=":")
    line = f"python {write_app(launch)} lr=1; python app.py lr=2; python app.py -m lr=3"
    lines = [each for each in launch("--", "sh", "-c", line).log().split() if "RUN" in each]
    assert lines == ["RUN/outputs/app", "RUN/outputs/app-2", "RUN/multirun/app-3/0"]


def test_a_program_that_only_reads_key_value_arguments_gets_no_more_of_them(launch):
    source = """
        import sys, hydra
        with hydra.initialize(version_base=None):
            config = hydra.compose(return_hydra_config=True)
        print(sys.argv[1:], config.hydra.run.dir[:8])
    """
    run = launch("job.arg_style=hydra", "job.args.lr=1", "--", launch.write("t.py", source))
    assert run.log() == "['lr=1'] outputs/\n"
