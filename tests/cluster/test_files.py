"""A job's files on real nodes that share no disk: they outlive any node, and they come home."""

import importlib.util
import json

import pytest
import torch
from clusters import APART
from harness import wait_until
from trainers import TRAINERS

CLUSTERS = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("hosts", "kube")]
WRITES = "echo $RANK >$LAUNCH_RUN_DIR/shard$RANK; [ $RANK = 1 ] || echo weights >model"
on_kubernetes = pytest.mark.xdist_group("kube")


@pytest.fixture(params=CLUSTERS)
def cluster(request, launch):
    launch.write(".launchignore", "run*\n.console*\ncalm\n")
    return request.getfixturevalue(request.param)


def results(run):
    return [(run.dir / name).read_text() for name in ("shard0", "shard1", "code/model")]


def surviving_a_node(launch, cluster):
    words = ["timeouts.heartbeat=6", "timeouts.shutdown=2"]
    if cluster.command == "ssh":
        return ["backend=ssh", "backend.hosts=node[1-3]", "topology.nodes=2", *words]
    return [launch.write("apart.yaml", APART), *cluster.two, *words]


@pytest.mark.quick_cases("hosts-dcp-0")
@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_node_is_powered_off_and_the_weights_are_the_same(launch, cluster, trainer, lost):
    if trainer in ("lightning", "transformers") and not importlib.util.find_spec(trainer):
        pytest.skip(f"needs {trainer}, which `./dev slow` installs")
    calm = launch("job.cwd=calm", "--", launch.write("calm/t.py", TRAINERS[trainer])[5:], ranks=2)
    script = launch.write("t.py", TRAINERS[trainer])
    run = launch.start(*surviving_a_node(launch, cluster), "--", script, "slowly")
    nodes = wait_until(lambda: run.events("attempt_started"))[0]["nodes"]
    assert nodes[0]["host"] != nodes[1]["host"]

    def a_checkpoint_is_copied():
        copies = json.loads(launch.cli("status", "--json", run.dir).out)["copies"]
        return copies and copies["size"] > 40_000

    wait_until(a_checkpoint_is_copied)
    with cluster.without(nodes[lost]["host"]):
        run.wait(0)
    cause = run.events("attempt_ended")[0]["cause"]
    assert (cause["kind"], cause["hosts"]) == ("node_lost", [nodes[lost]["host"]])
    assert run.out.count("resuming from") >= 2 and "restored " in run.err
    ours, theirs = (torch.load(each.dir / "final.pt") for each in (run, calm))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


@pytest.mark.quick_cases("hosts")
def test_results_come_home_and_a_resumed_run_has_them(launch, cluster):
    script = f"cat model $LAUNCH_RUN_DIR/shard* || true; {WRITES}"
    run = launch(*cluster.two, "--", "sh", "-c", script)
    assert results(run) == ["0\n", "1\n", "weights\n"]
    wait_until(lambda: not cluster.leftovers())
    launch.cli("resume", run.dir)
    assert run.log(0, attempt=1) == run.log(1, attempt=1) == "weights\n0\n1\n"


@pytest.mark.quick_cases("hosts")
def test_what_is_too_large_is_kept_for_a_resume_and_for_a_pull(launch, cluster):
    script = f"cat model $LAUNCH_RUN_DIR/shard* || true; {WRITES}"
    run = launch(*cluster.two, "backend.max_fetch=0", "--", "sh", "-c", script)
    assert "launch pull" in run.err and not (run.dir / "shard0").exists()
    launch.cli("resume", run.dir)
    assert run.log(0, attempt=1) == run.log(1, attempt=1) == "weights\n0\n1\n"
    launch.cli("pull", run.dir)
    assert results(run) == ["0\n", "1\n", "weights\n"]


@on_kubernetes
def test_a_detached_jobs_results_outlive_its_pods_and_hold_no_gpu(launch, kube):
    gpus = "backend.patch={containers: [{resources: {limits: {nvidia.com/gpu: 4}}}]}"
    run = launch(*kube.two, gpus, "backend.detach=true", "--", "sh", "-c", WRITES)
    kube.wait_for_the_end()
    kube.kubectl("delete", "pods", *kube.pods().values())  # as when their machines are scaled away
    assert 'nvidia.com/gpu"' not in kube.kubectl("get", "pods", "-o=jsonpath={..resources}")
    launch.cli("status", run.dir)
    launch.cli("clean", ".", "--keep=0", "--yes", code=1)
    launch.cli("pull", run.dir)
    assert results(run) == ["0\n", "1\n", "weights\n"]


@on_kubernetes
@pytest.mark.slow
def test_a_keeper_on_a_claim_outlives_its_own_pod(launch, kube):
    words = [*kube.two, "backend.keeper=shared", "backend.detach=true"]
    run = launch(*words, "--", "sh", "-c", WRITES)
    kube.wait_for_the_end()
    kube.kubectl("delete", "pods", "--all")
    wait_until(lambda: "Running" in kube.kubectl("get", "pods"))
    launch.cli("pull", run.dir)
    assert results(run) == ["0\n", "1\n", "weights\n"]


@on_kubernetes
@pytest.mark.slow
def test_with_no_keeper_the_pods_wait_until_their_files_are_fetched(launch, kube):
    words = [*kube.two, "backend.keeper=none", "backend.detach=true"]
    run = launch(*words, "--", "sh", "-c", WRITES)
    wait_until(lambda: len(kube.pods()) == 2 and "succeeded" in launch.cli("status", run.dir).out)
    wait_until(lambda: "waiting for `launch pull`" in kube.kubectl("logs", kube.pods()[0]))
    launch.cli("pull", run.dir)
    assert results(run) == ["0\n", "1\n", "weights\n"]
