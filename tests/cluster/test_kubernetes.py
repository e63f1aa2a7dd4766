"""backend=kubernetes, on a real cluster. See test_remote.py for what it shares with ssh."""

import json
import signal

import pytest
import yaml
from harness import ROOT, wait_until

pytestmark = pytest.mark.xdist_group("kube")
HOLD = ["--", "sh", "-c", "echo up $RANK; until [ -e /tmp/go ]; do sleep .05; done"]
RESUMABLE = ["--", ROOT / "examples/resumable.py", "--steps", "60"]
APART = """
backend:
  patch:
    topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector: {matchExpressions: [{key: launch/run, operator: Exists}]}
    tolerations:
      - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 1}
"""


def test_the_plan_is_what_is_applied_and_pod_0_is_replaced(launch, kube):
    words = [*kube.two, "backend.volumes=[shared:/data]", "run.id=x"]
    script = "df -m /dev/shm | tail -1; touch /data/$RANK; " + HOLD[-1]
    run = launch.start(*words, *HOLD[:-1], script).until("up", 2)
    planned = launch.plan(f"run.dir={run.dir}", *words, *HOLD[:-1], script)["request"]
    (job,) = json.loads(kube.kubectl("get", "jobs", "-o", "json"))["items"]
    *_, wanted = yaml.safe_load_all(planned)
    assert wanted["metadata"]["name"] == job["metadata"]["name"]
    assert (
        wanted["spec"]["template"]["spec"]["subdomain"]
        == job["spec"]["template"]["spec"]["subdomain"]
    )
    secret = json.loads((run.dir / ".job.json").read_text())["secret"]
    assert secret not in kube.kubectl("get", "jobs,pods,services", "-o", "json") + planned
    assert int(run.log(0).split()[1]) > 64 and (kube.folder / "shared/1").exists()
    wait_until(lambda: "[rank 1] up 1" in kube.kubectl("logs", kube.pods()[1]))
    kube.kubectl("delete", "pod", kube.pods()[0], "--wait=false")
    run.until("up", 4)
    kube.touch("go")
    assert (
        "was deleted" in run.wait(0).err
        and run.events("attempt_ended")[0]["cause"]["kind"] != "cancelled"
    )


def test_it_says_why_a_pod_is_pending(launch, kube):
    run = launch.start(*kube.one, "accelerator=cuda", "--", "true", ranks=5)
    run.until("Insufficient nvidia.com/gpu").send(signal.SIGINT)
    assert run.wait(130).report["state"] == "cancelled"
    assert "is forbidden" in launch.refuses(
        *kube.one, "backend.namespace=kube-system", "--", "true"
    )


@pytest.mark.slow
def test_an_image_that_cannot_be_pulled(launch, kube):
    run = launch(*kube.one, "backend.image=localhost/none:1", "--", "true", code=2)
    assert "Check backend.image" in run.cause["summary"]


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_pod_that_runs_out_of_memory(launch, kube, nodes):
    source = "import os, time\nif int(os.environ['RANK']) + 1 == int(os.environ['WORLD_SIZE']): x = b'x' * 10**9\ntime.sleep(600)"
    words = [f"topology.nodes={nodes}", "backend.memory=400M", "--", launch.write("t.py", source)]
    run = launch.start(*kube.one, *words).wait()
    assert run.blame == ("out_of_memory", [nodes - 1]) and run.cause["hosts"][0].startswith("node")


@pytest.mark.slow
def test_the_only_pod_is_evicted_and_the_job_resumes(launch, kube):
    run = launch.start(*kube.one, *HOLD).until("up 0")
    kube.kubectl("delete", "pod", kube.pods()[0], "--wait=false")
    run.until("up 0", 2)
    kube.touch("go")
    assert run.wait(0).report["state"] == "succeeded"


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1])
def test_a_machine_is_powered_off_and_the_weights_are_the_same(launch, kube, index):
    calm = launch(*RESUMABLE).log().splitlines()[-1]
    words = [launch.write("apart.yaml", APART), *kube.two, "timeouts.heartbeat=4"]
    run = launch.start(*words, *RESUMABLE, "--pause", "0.2")
    nodes = wait_until(lambda: run.events("attempt_started"))[0]["nodes"]
    assert nodes[0]["host"] != nodes[1]["host"]
    saved = ["exec", kube.pods()[1], "--", "sh", "-c", "ls /launch/runs/*/checkpoint.pt || true"]
    wait_until(lambda: kube.kubectl(*saved))
    with kube.without(nodes[index]["host"]):
        run.wait(0)
    assert "resuming from step" in run.out and calm in run.out
    cause = run.events("attempt_ended")[0]["cause"]
    assert (cause["kind"], cause["hosts"]) == ("node_lost", [nodes[index]["host"]])


@pytest.mark.slow
def test_a_new_pod_avoids_a_machine_that_has_failed_its_check(launch, kube):
    first = "mkdir /data/$TEST 2>/dev/null && echo $LAUNCH_MACHINE >/data/$TEST/sick"
    check = f'{first}; test "$LAUNCH_MACHINE" != $(cat /data/$TEST/sick)'
    job = {"restart": {"check": ["sh", "-c", check.replace("$TEST", launch.mark)]}}
    words = [launch.write("job.yaml", json.dumps(job)), "backend.volumes=[shared:/data]"]
    run = launch(*words, *kube.one, "--", "true")
    sick = (kube.folder / "shared" / launch.mark / "sick").read_text().strip()
    assert [each["host"] for each in run.report["excluded"]] == [sick]
    assert run.report["ranks"][0]["host"] != sick


@pytest.mark.slow
def test_a_resumed_run_finds_its_checkpoint_on_a_volume(launch, kube):
    words = [*kube.one, "backend.volumes=[shared:/data]", "backend.folder=/data/launch"]
    script = (
        'cd $LAUNCH_RUN_DIR; echo $LAUNCH_ATTEMPT >>saved; cat saved; test "$LAUNCH_ATTEMPT" = 1'
    )
    run = launch(*words, "--", "sh", "-c", script, code=1)
    launch.cli("resume", run.dir)
    assert run.report["state"] == "succeeded" and run.log(attempt=1) == "0\n1\n"
