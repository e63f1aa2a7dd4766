"""A trainer on one node and its server on another. Slurm has the same in test_slurm.py."""

import pytest
from roles import check_across_nodes

CLUSTERS = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("hosts", "kube")]


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_a_killed_server_is_blamed_and_both_roles_restart(launch, request, cluster):
    launch.write(".launchignore", "run*\n.console*\n")
    check_across_nodes(launch, request.getfixturevalue(cluster).two)


@pytest.mark.xdist_group("kube")
def test_each_role_runs_in_its_own_image(launch, kube):
    launch.write(".launchignore", "run*\n.console*\n")
    job = launch.write(
        "job.yaml",
        """
        roles:
          first:
            job: {command: [sh, -c, "echo $IMAGE > first.txt"]}
          second:
            backend: {image: "localhost/machine:1-other"}
            job: {command: [sh, -c, "echo $IMAGE > second.txt"]}
        """,
    )
    run = launch(job, *kube.two)
    written = [next(run.dir.rglob(f"{name}.txt")).read_text() for name in ("first", "second")]
    assert written == ["localhost/machine:1\n", "localhost/machine:1-other\n"]
    assert "Kueue would admit" in launch.refuses(job, "backend.queue=q", *kube.two)
    run = launch(job, *kube.two, "roles.second.backend.image=No such name", code=None)
    assert run.code and run.cause["kind"] == "start_failed" and "InvalidImageName" in run.err
