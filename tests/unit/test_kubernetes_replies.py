"""What backend=kubernetes makes of each reply of kubectl, with a fake kubectl and a fake clock."""

import dataclasses
import json
import subprocess
from pathlib import Path

import pytest

from launcher import embedded
from launcher.hookspecs import LaunchError, Status, shipping
from launcher.plugins.kubernetes import Kubernetes, cluster, details, kubectl, lost

NAME = "launch-x"
BLIP = "Unable to connect to the server: net/http: TLS handshake timeout"
SERVER = "https://cluster.invalid"


class Clock:
    now = 1000.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class FakeKubectl:
    """It keeps objects, and answers the calls that the backend makes."""

    def __init__(self, clock):
        self.clock, self.objects, self.calls, self.server = clock, [], [], SERVER
        self.context = "lab"
        self.fault = lambda words: None
        """Given a call, it returns None, "before" or "after" for when the call fails, or a reply."""
        self.refused_kind, self.default_storage_class = None, ""

    def run(self, command, input="", **options):
        words = [word for word in command[1:] if not word.startswith(("--context", "--namespace"))]
        self.calls.append(words)
        fault = self.fault(words)
        if isinstance(fault, tuple):
            return subprocess.CompletedProcess(command, *fault)
        if fault != "before":
            out, err = getattr(self, words[0])(words[1:], input)
        if fault:
            out, err = "", BLIP
        return subprocess.CompletedProcess(command, int(bool(err)), out, err)

    def config(self, words, text):
        context = {"name": self.context, "context": {"namespace": "ours"}}
        clusters = [{"cluster": {"server": self.server}}]
        return json.dumps({"contexts": [context], "clusters": clusters}), ""

    def create(self, words, text):
        if "--dry-run=server" in words:
            return self.default_storage_class, ""
        out = err = ""
        for each in json.loads(text)["items"]:
            kind, name = each["kind"], each["metadata"]["name"]
            about = f'error when creating "STDIN": {kind.lower()}s "{name}"'
            if kind == self.refused_kind:
                err += f"Error from server (Forbidden): {about} is forbidden: exceeded quota\n"
            elif self.named(kind, name):
                err += f"Error from server (AlreadyExists): {about} already exists\n"
            else:
                each["metadata"]["uid"] = f"uid-{name}"
                self.objects.append(each)
                out += f"{kind}/{name} uid-{name}\n"
        return out, err

    def get(self, words, text):
        found = self.selected(words)
        if words[-1] == "json":
            return json.dumps({"items": found}), ""
        lines = [f"{e['kind']}/{e['metadata']['name']} {e['metadata']['uid']}\n" for e in found]
        return "".join(lines), ""

    def delete(self, words, text):
        if "--force" not in words:  # a finalizer holds the pod
            found = self.selected(words)
            self.objects = [each for each in self.objects if each not in found]
        return "", ""

    def patch(self, words, text):
        patch = json.loads(words[-1])
        if words[0] == "pod":
            self.objects.remove(self.named("Pod", words[1]))
        for word in words:
            if word.startswith(("secret/", "service/", "persistentvolumeclaim/")):
                metadata = self.named(*word.split("/"))["metadata"]
                metadata.setdefault("ownerReferences", []).extend(
                    patch["metadata"]["ownerReferences"]
                )
        return "", ""

    def named(self, kind, name):
        for each in self.objects:
            if (each["kind"].lower(), each["metadata"]["name"]) == (kind.lower(), name):
                return each
        return None

    def selected(self, words):
        kinds = [kind.partition(".")[0].lower().removesuffix("s") for kind in words[0].split(",")]
        found = [each for each in self.objects if each["kind"].lower() in kinds]
        if words[1].startswith("--selector="):
            _, key, value = words[1].split("=")
            return [each for each in found if each["metadata"]["labels"].get(key) == value]
        return found

    def fail(self, verb, when="before", times=float("inf")):
        failed = []

        def fault(words):
            if verb in (words[0], "any") and len(failed) < times:
                failed.append(words)
                return when
            return None

        self.fault = fault

    def recover(self):
        self.fault = lambda words: None

    def made(self, *start):
        return [words for words in self.calls if tuple(words[: len(start)]) == start]

    def shows(self, submission, *objects, after=60):
        """The status when the cluster has these objects, so many seconds later."""
        self.objects = list(objects)
        self.clock.sleep(after)
        return submission.poll(True)


@pytest.fixture
def fake(monkeypatch):
    clock = Clock()
    fake, real_run = FakeKubectl(clock), subprocess.run

    def run(command, **options):
        if command[0] == "true":
            return fake.run(command, **options)
        return real_run(command, **options)

    monkeypatch.setattr(subprocess, "run", run)
    for module in (cluster, details, kubectl, lost):
        monkeypatch.setattr(module, "time", clock)
    return fake


def attached(nodes=2, **more):
    handle = {"name": NAME, "kubectl": ["true"], "server": SERVER, "keeper": ""}
    handle["run_dirs"] = "/launch/runs/x/.records/pod-"
    handle |= {"spares": 0, "start": 0, "first_attempt": 0, "sweep": ""}
    return Kubernetes().attach(handle | {"nodes": nodes, "min_nodes": nodes, **more})


def job(condition=None, nodes=2, queue=None, suspend=False, **status):
    labels = {"launch/run": NAME, "kueue.x-k8s.io/queue-name": queue}
    spec = {"completions": nodes, "backoffLimitPerIndex": 3, "podFailurePolicy": {}}
    if condition:
        status["conditions"] = [{"type": condition, "status": "True", "message": "as it says"}]
    metadata = {"name": NAME, "uid": "job", "labels": labels}
    return {
        "kind": "Job",
        "metadata": metadata,
        "spec": spec | {"suspend": suspend},
        "status": status,
    }


RUNNING = {"running": {"startedAt": "t"}}


def exited(code, reason="Error", message=""):
    return {
        "terminated": {"exitCode": code, "reason": reason, "message": message, "startedAt": "t"}
    }


def waiting(reason, message=""):
    return {"waiting": {"reason": reason, "message": message}}


def pod(index, main=RUNNING, results=None, failures=0, conditions=(), deleted=False, **status):
    """By default, `results` is as far as the main container."""
    results = results or (exited(0) if "terminated" in main else main)
    name = f"{NAME}-{index}-{failures}"
    annotations = {
        "batch.kubernetes.io/job-completion-index": str(index),
        "batch.kubernetes.io/job-index-failure-count": str(failures),
    }
    metadata = {"name": name, "uid": name, "labels": {"launch/run": NAME}}
    metadata |= {"annotations": annotations, "creationTimestamp": str(failures)}
    if deleted:
        metadata |= {"deletionTimestamp": "t", "deletionGracePeriodSeconds": 45}
    if "terminated" in main and "terminated" in results:
        status["phase"] = "Failed" if main["terminated"]["exitCode"] else "Succeeded"
    status["conditions"] = list(conditions)
    status["containerStatuses"] = [
        {"name": "launch", "state": main},
        {"name": "results", "state": results},
    ]
    spec = {"nodeName": f"node{index}"}
    return {"kind": "Pod", "metadata": metadata, "spec": spec, "status": status}


SILENT = [{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": "True"}]
TAINTED = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByTaintManager"}


def given_up(index):
    return pod(index, conditions=[*SILENT, TAINTED], deleted=True)


def event(uid, message, count=1):
    about = {"involvedObject": {"uid": uid}, "reason": "Failed", "message": message}
    return {"kind": "Event", "metadata": {"name": "e"}, "count": count, **about}


# Submitting.


def request_for(count=1, keeper="none", **fields):
    words = [
        f"backend.keeper={keeper}",
        "backend=kubernetes",
        "backend.image=i:1",
        "backend.kubectl=['true']",
        "framework=none",
    ]
    first = embedded.configure(["true"], [*words, "backend.max_code_mb=0"], None)
    jobs = [dataclasses.replace(first, run_id=f"run{n}", **fields) for n in range(count)]
    return Kubernetes().render_request(jobs)


@pytest.fixture(autouse=True)
def _small_parcels(monkeypatch):
    def parcels(job):
        return {"agent": b"agent", "order": job.run_id.encode()}

    monkeypatch.setattr(shipping, "parcels", parcels)
    monkeypatch.setattr(shipping, "keeper_parcel", lambda: b"agent")


def submit(count=1):
    return list(Kubernetes().submit_request(request_for(count)))


@pytest.mark.parametrize("storage_class", ["", "standard"])
def test_a_keeper_outlives_its_job_and_has_a_claim_if_the_cluster_gives_one(fake, storage_class):
    fake.default_storage_class = storage_class
    (submission,) = Kubernetes().submit_request(request_for(keeper="auto"))
    submission.clean_up()
    (keeper,) = [each for each in fake.objects if each["kind"] == "Job"]
    owners = [each["metadata"]["ownerReferences"] for each in fake.objects if each is not keeper]
    assert all([owner["uid"] for owner in each] == [keeper["metadata"]["uid"]] for each in owners)
    disk = keeper["spec"]["template"]["spec"]["volumes"][-1]
    claims = [each for each in fake.objects if each["kind"] == "PersistentVolumeClaim"]
    assert len(claims) == ("persistentVolumeClaim" in disk) == bool(storage_class)
    submission.remove_files()
    assert fake.objects == claims  # which Kubernetes removes with their owner


def test_the_foreseen_handle_is_the_submissions_though_the_context_changes(fake):
    backend, request = Kubernetes(), request_for(resumed=2)
    (handle,) = backend.foresee(request)
    assert not fake.objects and handle["start"] == 2
    assert handle["kubectl"] == ["true", "--context=lab", "--namespace=ours"]
    fake.context = "another"
    (submission,) = backend.submit_request(request)
    assert submission.handle == handle


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("failing", [{0}, {1}, {2}, {3}, {1, 2}, {2, 3}, {1, 2, 3, 5}])
def test_each_object_is_made_and_owned_whichever_calls_fail(fake, failing, when):
    fake.fault = lambda words: when if len(fake.calls) - 1 in failing else None
    (submission,) = submit()
    *owned, made = fake.objects
    assert made["kind"] == "Job" and len(owned) == 5 and not submission.messages()
    for each in owned:
        assert each["metadata"]["ownerReferences"][0]["uid"] == made["metadata"]["uid"]


@pytest.mark.parametrize("kind", ["Secret", "Job"])
def test_a_refusal_is_not_retried_and_leaves_nothing(fake, kind):
    fake.refused_kind = kind
    with pytest.raises(LaunchError, match=r"Kubernetes rejected the job: .*exceeded quota"):
        submit()
    assert not fake.objects and len(fake.made("create")) <= 2


def test_objects_of_an_earlier_run_with_the_same_name_are_left_alone(fake):
    submit()
    before = json.dumps(fake.objects)
    with pytest.raises(LaunchError, match="exists already"):
        submit()
    assert json.dumps(fake.objects) == before


def test_giving_up_without_proof_of_removal_gives_the_command(fake):
    def fault(words):
        if fake.named("Job", request_name):
            return "before"
        return "after" if len(fake.made("create")) == 2 else None

    request_name = Kubernetes().foresee(request_for())[0]["name"]
    fake.fault = fault
    with pytest.raises(LaunchError, match=r"could not be submitted.*The Job may exist") as caught:
        submit()
    fake.recover()
    fake.run(str(caught.value).split("`")[1].split())
    assert not fake.objects


def test_a_kubectl_that_cannot_name_its_cluster_creates_nothing(fake):
    fake.fail("config")
    with pytest.raises(LaunchError, match="cannot tell which cluster"):
        submit()
    assert not fake.objects


def test_in_a_pod_kubectl_gets_no_flag_that_would_hide_the_service_account(fake):
    fake.fail("config", (1, "", "error: current-context must exist in order to minify"))
    (submission,) = submit()
    assert submission.handle["kubectl"] == ["true"] and submission.poll(True).state == "pending"
    assert "--request-timeout" not in json.dumps(fake.calls)


def test_a_sweeps_unowned_secrets_go_with_its_last_job_despite_failing_calls(fake):
    fake.fail("patch")
    first, second = submit(2)
    assert "will not remove" in first.messages()[0]
    fake.fault = lambda words: "before" if len(fake.calls) % 2 else None
    first.clean_up()
    assert fake.named("Secret", f"{first.name}-agent-0")
    second.clean_up()
    assert not fake.objects


def test_a_clean_up_that_fails_gives_the_command_and_can_be_repeated(fake):
    (submission,) = submit()
    fake.fail("delete")
    submission.clean_up()
    assert "delete jobs,services,secrets" in submission.messages()[0]
    fake.recover()
    submission.clean_up()
    assert not fake.objects


# Proof of the end.


@pytest.mark.parametrize(
    "reply",
    [(1, "", BLIP), (0, "", ""), (0, "<html>", ""), (0, "{}", ""), (0, '{"items": [{"kind": "Pod"}]}', "")],
)  # fmt: skip
def test_a_failed_or_unreadable_reply_is_unknown_and_keeps_the_routes(fake, reply):
    submission, objects = attached(), [job(), pod(0), pod(1)]
    assert fake.shows(submission, *objects) == Status("running")
    routes = submission.routes()
    fake.fail("get", reply)
    assert fake.shows(submission, *objects).state == "unknown" and submission.routes() == routes
    fake.recover()
    assert fake.shows(submission, *objects) == Status("running") and not submission.messages()


def test_a_deleted_job_has_ended_when_its_pods_have(fake):
    submission = attached()
    fake.shows(submission, job(), pod(0))
    assert fake.shows(submission, pod(0, deleted=True)).state == "running"
    status = fake.shows(submission, given_up(1))
    assert (status.state, status.kind) == ("ended", "cancelled")


def test_another_cluster_under_the_same_context_name_proves_nothing(fake):
    fake.server = "https://other.invalid"
    status = fake.shows(attached())
    assert status.state == "unknown" and "Check KUBECONFIG" in status.reason


def test_a_complete_job_without_pods_has_succeeded(fake):
    status = fake.shows(attached(), job("Complete"))
    assert (status.state, status.kind) == (
        "ended",
        "succeeded",
    ) and "pods are gone" in status.reason


def test_a_failed_job_without_pods_says_what_is_known(fake):
    status = fake.shows(attached(), job("Failed", failedIndexes="1"))
    assert status.state == "ended" and "as it says (1)" in status.reason
    assert "pods are gone" in status.reason


def test_a_pod_that_the_kubelet_refuses_is_named_with_its_reason(fake):
    refused = pod(1, failures=3)
    refused["status"] = {
        "phase": "Failed",
        "reason": "UnexpectedAdmissionError",
        "message": "no GPU",
    }
    status = fake.shows(attached(), job("Failed"), refused)
    assert "on node1 cannot start: UnexpectedAdmissionError: no GPU" in status.reason


def test_an_eviction_by_the_kubelet_is_told_with_its_reason(fake):
    submission = attached()
    fake.shows(submission, job(), pod(0), pod(1, exited(137), reason="Evicted", message="disk"))
    assert submission.messages()[0].endswith("Evicted: disk")


@pytest.mark.parametrize(("code", "kind"), [(137, "out_of_memory"), (76, "node_lost")])
def test_a_pod_is_out_of_memory_only_if_that_ended_it(fake, code, kind):
    killed = pod(0, exited(code, "OOMKilled"), failures=3)
    assert fake.shows(attached(1), job("Failed", 1), killed).kind == kind


# Routes.


def test_each_pod_that_may_hold_logs_has_a_route(fake):
    submission = attached(4)
    assert submission.has_routes and not submission.routes()
    replaced, replacement = pod(0, exited(shipping.REPLACE_ME)), pod(0, failures=1)
    between_containers = pod(1, exited(0), results=RUNNING)
    never_started = [pod(2, exited(1)), pod(2, waiting("ContainerCreating"), failures=1)]
    pods = [replaced, replacement, between_containers, *never_started, given_up(3)]
    fake.shows(submission, job(nodes=4), *pods)
    assert {route.name: route.command[1:2] for route in submission.routes()} == {
        f"pod {NAME}-0-0": ["logs"],
        f"pod {NAME}-0-1": ["exec"],
        f"pod {NAME}-1-0": [],
    }


def test_a_running_pods_route_says_that_it_is_preparing_and_then_takes_the_way_in(fake, tmp_path):
    submission = attached(1, folder=str(tmp_path), start=1)
    fake.shows(submission, job(nodes=1), pod(0))
    (route,) = submission.routes()
    way_in = Path(shipping.way_in(route.run_dir, 1))
    way_in.parent.mkdir(parents=True)
    (tmp_path / "script").write_text("echo relay")
    inside = route.command[route.command.index("--") + 1 :]
    with subprocess.Popen(inside, stdout=subprocess.PIPE, text=True) as shell:
        said = shell.stdout.readline() + shell.stdout.readline()
        (tmp_path / "script").rename(way_in)
        assert "preparing" in said and shell.stdout.read() == "relay\n"


def test_the_route_of_a_pod_that_is_removed_after_the_end_goes_too(fake):
    submission = attached(1)
    ended = fake.shows(submission, job("Complete", 1), pod(0, exited(0)))
    assert submission.routes()
    assert fake.shows(submission) == ended and not submission.routes()


@pytest.mark.parametrize(
    "complaint", ["", BLIP, 'Error from server (NotFound): pods "p" not found']
)
def test_a_routes_failure_always_has_a_reason(fake, complaint):
    assert attached().explain(None, complaint)


# Pods that cannot start.

BAD_SETUP = exited(1, message="modul: command not found")
NO_IMAGE = waiting("ErrImagePull", 'failed to resolve reference "i:1": i:1: not found')
NO_REGISTRY = waiting("ImagePullBackOff", "dial tcp: i/o timeout")
AS_ROOT = waiting("CreateContainerConfigError", "container has runAsNonRoot and will run as root")
PROOFS = [BAD_SETUP, NO_IMAGE, waiting("InvalidImageName"), AS_ROOT]


@pytest.mark.parametrize("state", PROOFS)
def test_a_job_is_hopeless_when_no_pod_can_ever_start(fake, state):
    status = fake.shows(attached(), job(), pod(0, state), pod(1, state))
    assert (status.state, status.kind, status.is_hopeless) == ("pending", "start_failed", True)


@pytest.mark.parametrize("state", PROOFS)
def test_a_pod_that_cannot_start_beside_running_ones_is_only_a_message(fake, state):
    submission = attached()
    assert fake.shows(submission, job(), pod(0), pod(1, state)) == Status("running")
    assert len(submission.messages()) == 1


@pytest.mark.parametrize("state", PROOFS)
def test_a_job_that_has_run_is_never_hopeless(fake, state):
    assert not fake.shows(attached(1), job(nodes=1), pod(0, state, failures=1)).is_hopeless
    submission = attached(1)
    submission.note_attempts(1)
    assert not fake.shows(submission, job(nodes=1), pod(0, state)).is_hopeless


@pytest.mark.parametrize(
    "states",
    [
        [exited(128, "StartError", "error running hook")] * 2,
        [waiting("CreateContainerConfigError", "failed to sync secret cache")] * 2,
        [NO_REGISTRY] * 2,
        [BAD_SETUP, waiting("ContainerCreating")],
    ],
)
def test_trouble_that_may_pass_is_not_hopeless_however_long_it_lasts(fake, states):
    submission, pods = attached(), [pod(index, state) for index, state in enumerate(states)]
    for _ in range(3):
        status = fake.shows(submission, job(), *pods, after=3600)
        assert status.state == "pending" and not status.is_hopeless


@pytest.mark.parametrize(
    ("message", "count", "is_hopeless"),
    [("i/o timeout", 2, False), ("i/o timeout", 3, True), ("pull QPS exceeded", 9, False)],
)
def test_a_pull_has_to_fail_three_times(fake, message, count, is_hopeless):
    failures = event(f"{NAME}-0-0", f"Failed to pull image: {message}", count)
    status = fake.shows(attached(1), job(nodes=1), pod(0, NO_REGISTRY), failures)
    assert status.is_hopeless == is_hopeless


def test_a_pod_whose_results_container_cannot_start_is_not_running(fake):
    status = fake.shows(attached(1), job(nodes=1), pod(0, RUNNING, results=AS_ROOT))
    assert status.state == "pending" and "runAsNonRoot" in status.reason


def test_a_job_whose_pods_are_refused_says_why(fake):
    assert (
        "PodSecurity" in fake.shows(attached(), job(), event("job", "violates PodSecurity")).reason
    )


# Queues and suspension.


def test_kueues_reason_for_not_admitting_a_job_is_shown(fake):
    unmet = {"type": "QuotaReserved", "status": "False", "message": "LocalQueue q doesn't exist"}
    metadata = {"labels": {"kueue.x-k8s.io/job-uid": "job"}}
    workload = {"kind": "Workload", "metadata": metadata, "status": {"conditions": [unmet]}}
    status = fake.shows(attached(), job(queue="q", suspend=True), workload)
    assert status == Status("pending", "it waits in the Kueue queue q: LocalQueue q doesn't exist")


def test_a_job_that_is_suspended_after_it_has_started_is_called_preempted(fake):
    submission, suspended = attached(1), job(nodes=1, queue="q", suspend=True)
    fake.shows(submission, job(nodes=1), pod(0))
    fake.shows(submission, suspended, pod(0, deleted=True))
    assert "preempted or suspended" in submission.messages()[0]
    assert "preempted or suspended" in fake.shows(submission, suspended).reason


def test_the_count_of_attempts_is_noted_once_and_tried_again_after_a_pause(fake):
    submission = attached(first_attempt=2)
    submission.note_attempts(2)
    fake.fail("patch", times=1)
    for _ in range(3):
        submission.note_attempts(3)
    assert len(fake.calls) == 1
    for _ in range(3):
        fake.clock.sleep(60)
        submission.note_attempts(3)
    assert [json.loads(words[-1]) for words in fake.calls] == [
        {"stringData": {"attempts": "3"}}
    ] * 2


@pytest.mark.parametrize(("noted", "failures", "first"), [(4, 0, 4), (7, 0, 7), (5, 2, 6)])
def test_a_new_pod_counts_on_from_the_noted_attempts(fake, noted, failures, first):
    (resumed,) = request_for(first_attempt=4).jobs
    environ = {"JOB_COMPLETION_INDEX": "0", "LAUNCH_SERVICE": NAME}
    environ |= {"LAUNCH_EARLIER_ATTEMPTS": str(noted), "LAUNCH_FAILURES": str(failures)}
    assert resumed.first_attempt + Kubernetes().place(resumed, environ).first_attempt == first


# Lost machines.


def test_a_lost_pod_is_cleared_after_its_grace_and_despite_a_failed_call(fake):
    submission, objects = attached(), [job(), pod(0), given_up(1)]
    for after in (0, 40):
        fake.shows(submission, *objects, after=after)
        submission.tend()
    assert not fake.made("delete")
    fake.fail("patch", times=1)
    for _ in range(2):
        fake.shows(submission, *objects)
        submission.tend()
    assert fake.objects == objects[:2] and "has been cleared" in submission.messages()[-1]


@pytest.mark.parametrize(
    "other",
    [
        pod(1, conditions=SILENT),
        pod(1, deleted=True),
        pod(1, conditions=[{"type": "Ready", "status": "True"}, TAINTED], deleted=True),
    ],
)
def test_a_pod_that_kubernetes_has_not_given_up_is_not_cleared(fake, other):
    submission = attached()
    for _ in range(3):
        fake.shows(submission, job(), pod(0), other)
        submission.tend()
    assert not fake.made("delete")


@pytest.mark.parametrize(
    ("nodes", "shape", "pods"),
    [
        (1, {}, [given_up(0)]),
        (2, {}, [given_up(0), given_up(1)]),
        (2, {"min_nodes": 1}, [given_up(0), pod(1)]),
        (3, {"min_nodes": 1, "spares": 2}, [given_up(0), pod(1), pod(2)]),
    ],
)
def test_lost_pods_that_could_be_running_the_job_are_left_to_the_user(fake, nodes, shape, pods):
    submission = attached(nodes, **shape)
    for _ in range(3):
        assert fake.shows(submission, job(nodes=nodes), *pods).state != "ended"
        submission.tend()
    assert not fake.made("delete") and "--force" in submission.messages()[1]


def test_no_pod_is_cleared_on_an_old_reply(fake):
    submission = attached()
    fake.shows(submission, job(), pod(0), given_up(1))
    submission.tend()
    fake.fail("get")
    fake.shows(submission)
    submission.tend()
    assert not fake.made("delete")
