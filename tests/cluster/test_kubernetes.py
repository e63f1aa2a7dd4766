"""backend=kubernetes, on a real cluster. See test_remote.py for what it shares with ssh."""

import base64
import json
import re
import signal

import pytest
import yaml
from clusters import APART, RANKS
from harness import wait_until

import launcher

pytestmark = pytest.mark.xdist_group("kube")
HOLD = ["--", "sh", "-c", "echo up $RANK; until [ -e /tmp/go ]; do sleep .05; done"]
RESTRICTED = """
backend:
  patch:
    containers:
      - securityContext:
          runAsNonRoot: true
          runAsUser: 1000
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
"""
# Of every five calls of one verb, the first fails. If they change something, the second loses its reply.
FLAKY = """
    #!/bin/sh
    for verb; do case $verb in -*) ;; *) break ;; esac; done
    echo >>"$0.$verb"
    case $verb:$(($(wc -l <"$0.$verb") % 5)) in
    *:1) ;;
    create:2 | patch:2 | delete:2) kubectl "$@" >/dev/null 2>&1 ;;
    *) exec kubectl "$@" ;;
    esac
    echo "Unable to connect to the server: net/http: TLS handshake timeout" >&2
    exit 1
"""


def the_job(kube):
    (job,) = json.loads(kube.kubectl("get", "jobs", RANKS, "-o", "json"))["items"]
    return job


def suspend(kube, is_suspended):
    patch = json.dumps({"spec": {"suspend": is_suspended}})
    kube.kubectl("patch", "job", the_job(kube)["metadata"]["name"], "--patch", patch)


def test_the_plan_is_what_is_applied_and_pod_0_is_replaced(launch, kube):
    words = [*kube.two, "backend.volumes=[shared:/data]", "run.id=x"]
    script = "df -m /dev/shm | tail -1; touch /data/$RANK; " + HOLD[-1]
    run = launch.start(*words, *HOLD[:-1], script).until("] up", 2)
    planned = launch.plan(f"run.dir={run.dir}", *words, *HOLD[:-1], script)["request"]
    job = the_job(kube)
    *_, wanted = yaml.safe_load_all(planned)
    assert wanted["metadata"]["name"] == job["metadata"]["name"]
    assert (
        wanted["spec"]["template"]["spec"]["subdomain"]
        == job["spec"]["template"]["spec"]["subdomain"]
    )
    secret = json.loads(next(run.dir.rglob("job.json")).read_text())["secret"]
    assert secret not in kube.kubectl("get", "jobs,pods,services", "-o", "json") + planned
    assert int(run.log(0).split()[1]) > 64 and (kube.folder / "shared/1").exists()
    wait_until(lambda: "[rank 1] up 1" in kube.kubectl("logs", kube.pods()[1]))
    kube.kubectl("delete", "pod", kube.pods()[0], "--wait=false")
    run.until("] up", 4)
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


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_pod_that_runs_out_of_memory(launch, kube, nodes):
    source = "import os, time\nif int(os.environ['RANK']) + 1 == int(os.environ['WORLD_SIZE']): x = b'x' * 10**9\ntime.sleep(600)"
    words = [f"topology.nodes={nodes}", "backend.memory=400M", "--", launch.write("t.py", source)]
    run = launch.start(*kube.one, *words).wait()
    assert run.blame == ("out_of_memory", [nodes - 1]) and run.cause["hosts"][0].startswith("node")


def test_the_only_pod_is_evicted_and_the_job_resumes(launch, kube):
    run = launch.start(*kube.one, *HOLD).until("up 0")
    kube.kubectl("delete", "pod", kube.pods()[0], "--wait=false")
    run.until("up 0", 2)
    kube.touch("go")
    assert run.wait(0).report["state"] == "succeeded"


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


def test_a_failed_run_is_a_failed_job_and_looking_at_it_deletes_nothing(launch, kube):
    run = launch(*kube.two, "backend.detach=true", "--", "sh", "-c", "echo bye; exit 3")
    kube.kubectl("wait", "jobs", RANKS, "--for=condition=Failed", "--timeout=90s")
    objects = {name for name in kube.leftovers() if "keeper" not in name}  # which ends by itself
    assert len([name for name in objects if name.startswith("pod/")]) == 2
    assert "exited with code 3" in launch.cli("report", run.dir).out
    assert objects.issubset(kube.leftovers())
    launch.cli("cancel", run.dir)


def test_a_job_whose_finished_pods_are_gone_has_still_succeeded(launch, kube):
    run = launch(*kube.one, "backend.detach=true", "--", "true")
    kube.kubectl("wait", "jobs", RANKS, "--for=condition=Complete", "--timeout=90s")
    kube.kubectl("delete", "pods", "--all")
    assert "succeeded" in launch.cli("status", run.dir).out
    launch.cli("cancel", run.dir)


def test_a_job_runs_once_and_leaves_nothing_though_kubectl_keeps_failing(launch, kube):
    flaky = launch.folder / launch.write("bin/flaky", FLAKY)
    run = launch(*kube.one, f"backend.kubectl={flaky}", "--", "echo", "result")
    assert run.log() == "result\n" and run.report["attempts"] == 1


def test_the_job_of_a_client_that_is_killed_as_it_submits_can_be_cancelled(launch, kube):
    script = '#!/bin/sh\ncase " $* " in *" patch service/"*) kill -9 $PPID; exit ;; esac\nexec kubectl "$@"\n'
    fatal = launch.folder / launch.write("bin/fatal", script)
    run = launch.start(*kube.one, f"backend.kubectl={fatal}", *HOLD).wait()
    assert "ownerReferences" not in kube.kubectl("get", "secrets", "-o", "json") and the_job(kube)
    launch.cli("cancel", run.dir)


def test_a_job_that_is_cancelled_before_its_first_attempt_leaves_nothing(launch, kube):
    run = launch(*kube.one, "backend.detach=true", "restart.check=sleep 600", *HOLD)
    wait_until(lambda: "running" in launch.cli("status", run.dir).out)
    launch.cli("cancel", run.dir)
    assert run.report["attempts"] == 0


def test_a_setup_that_fails_in_one_pod_does_not_end_the_job(launch, kube):
    line = f'[ "$JOB_COMPLETION_INDEX" = 0 ] || ! mkdir /data/{launch.mark} || exit 1'
    job = {"backend": {"setup": [line], "volumes": ["shared:/data"]}}
    run = launch(launch.write("job.yaml", json.dumps(job)), *kube.two, "--", "true")
    assert "cannot start" in run.err and run.report["state"] == "succeeded"


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("backend.image=Not/Valid:", "InvalidImageName"),
        ("backend.patch={securityContext: {runAsNonRoot: true}, containers: [{name: results, securityContext: {}}, {securityContext: {runAsUser: 1000}}]}", "runAsNonRoot"),
    ],
    ids=["image", "results"],
)  # fmt: skip
def test_a_job_that_can_never_start_is_cancelled_with_the_reason(launch, kube, word, said):
    run = launch(*kube.one, word, "--", "true", code=2)
    assert run.cause["kind"] == "start_failed" and said in run.cause["summary"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_suspended_job_goes_on_as_its_next_attempt(launch, kube, nodes):
    script = "echo attempt $LAUNCH_ATTEMPT; " + HOLD[-1]
    run = launch.start(*kube.one, f"topology.nodes={nodes}", *HOLD[:-1], script)
    run.until("] up", nodes)
    note = ["get", "secret", the_job(kube)["metadata"]["name"] + "-attempts", "-o", "json"]
    wait_until(
        lambda: base64.b64decode(json.loads(kube.kubectl(*note))["data"]["attempts"]) == b"1"
    )
    suspend(kube, True)
    run.until("it was preempted or suspended")
    wait_until(lambda: not kube.pods())
    suspend(kube, False)
    run.until("] up", 2 * nodes)
    kube.touch("go")
    run.wait(0)
    assert [run.log(attempt=n) for n in (0, 1)] == ["attempt 0\nup 0\n", "attempt 1\nup 0\n"]


def test_the_only_pod_on_a_lost_machine_is_replaced_when_the_user_removes_it(launch, kube):
    run = launch.start(launch.write("apart.yaml", APART), *kube.one, *HOLD).until("up 0")
    with kube.without(run.events("attempt_started")[0]["nodes"][0]["host"]):
        run.until("If you know that the machine is off")
        launch.spawn(["sh", "-c", re.search("is off, run `(.*)`", run.err)[1]]).wait(0)
        run.until("up 0", 2)
        kube.touch("go")
        assert run.wait(0).report["attempts"] == 2


def test_a_restricted_namespace_takes_the_pods_with_the_documented_patch(launch, kube):
    level = "pod-security.kubernetes.io/enforce"
    kube.kubectl("label", "namespace", "default", f"{level}=restricted")
    try:
        refused = launch.start(*kube.one, "--", "true").until("violates PodSecurity")
        refused.send(signal.SIGINT)
        refused.wait(130)
        run = launch(launch.write("job.yaml", RESTRICTED), *kube.one, "--", "id", "-u")
    finally:
        kube.kubectl("label", "namespace", "default", f"{level}-")
    assert run.log() == "1000\n"


def test_a_future_gets_its_value_or_the_reason_why_its_job_can_never_start(launch, kube):
    good = launcher.submit(pow, [2, 3], overrides=kube.one)
    bad = launcher.submit(pow, [2, 3], overrides=[*kube.one, "backend.image=Not/Valid:"])
    with pytest.raises(launcher.JobFailed, match="InvalidImageName"):
        bad.result()
    assert good.result().values == [8]
