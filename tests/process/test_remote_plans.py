"""What would be sent to ssh hosts and to Kubernetes. These need no cluster."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest
import yaml

import launcher
from launcher.model.schema import Program
from launcher.plugins.ssh import hosts
from launcher.shipping import code

KUBERNETES = ["backend=kubernetes", "backend.image=ours:1"]


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("a slots=8\nb slots=8\n", "a slots=8|b slots=8"),
        ("\ufeff# ours\r\n\r\nme@a\tslots = 2 # old\r\n  b  \r\n", "me@a slots=2|b"),
        ("a\na\nb slots=4 max_slots=8", "a slots=2|b slots=4"),
        ("a:4\nfd00::1\n", "a slots=4|fd00::1"),
        ("gpu[08-10,12] slots=1", "|".join(f"gpu{n} slots=1" for n in ("08", "09", "10", "12"))),
    ],
)
def test_hostfiles_as_people_write_them(text, found):
    Path("hostfile").write_bytes(text.encode())
    assert "|".join(map(str, hosts.read(["hostfile"]))) == found


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (b"a\n-oProxyCommand=x", "hostfile:2: '-oProxyCommand=x' is not a host"),
        (b"a slots=many", "not a number of slots"),
        (b"node[8-1]", "is not a range"),
        (b"node[1-99999]", "limit of 4096"),
        (b"# none\n", "names no host"),
        ("a\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_hostfile_that_cannot_be_read(launch, text, said):
    Path("hostfile").write_bytes(text)
    assert said in launch.refuses("backend=ssh", "backend.hostfile=hostfile", "--", "true")


def test_the_nodes_follow_from_the_hosts(launch):
    words = ["backend=ssh", "backend.hosts=node[1-3]"]
    assert launch.plan(*words, "--", "true")["world_size"] == 3
    two = launch.plan(*words, "topology.nodes=2", "--", "true")
    assert two["world_size"] == 2 and two["request"].count(", a spare") == 1
    assert "there are 3 hosts" in launch.refuses(*words, "topology.nodes=4", "--", "true")


@pytest.mark.parametrize("is_checkout", [True, False])
def test_which_files_are_sent(launch, is_checkout):
    for name in ("t.py", "pkg/a.py", "data/big.bin", "notes/a.md", "env/pyvenv.cfg", "pkg/a.ckpt"):
        launch.write(name, "x" * 1000)
    launch.write(".gitignore", "data/\n")
    Path(".launchignore").write_bytes(b"\xef\xbb\xbfnotes\r\n*.ckpt\r\nt.py\r\n")
    if is_checkout:
        subprocess.run(["git", "init", "-q"], check=True)
    archive = code.archive(code.choose(Program(command=["t.py"], cwd=os.getcwd()), 1))
    with tarfile.open(fileobj=io.BytesIO(archive)) as sent:
        names = {os.path.relpath(f"/{name}") for name in sent.getnames()} - {".", "pkg"}
    assert names == {"t.py", "pkg/a.py", ".gitignore", ".launchignore"}


def test_too_much_code_is_refused_with_the_largest_part(launch):
    launch.write("weights/a.bin", "x" * 2_000_000)
    said = launch.refuses(*KUBERNETES, "backend.max_code_mb=1", "--", launch.write("t.py", ""))
    assert "weights (2.0 MB)" in said and ".launchignore" in said


def job_of(*words):
    *_, job = yaml.safe_load_all(launcher.plan(["true"], overrides=[*KUBERNETES, *words]).request)
    return job


@pytest.mark.parametrize(
    ("accelerator", "resource"),
    [("cuda", "nvidia.com/gpu"), ("npu", "huawei.com/Ascend910"), ("tpu", "google.com/tpu")],
)
def test_a_pod_asks_for_the_topologys_devices(accelerator, resource):
    generation = ["accelerator.generation=v5e"] if accelerator == "tpu" else []
    shape = ["topology.nodes=4", "topology.devices_per_process=4", "backend.cpus_per_process=6"]
    job = job_of(f"accelerator={accelerator}", *shape, *generation)
    pod = job["spec"]["template"]["spec"]
    assert job["spec"]["completions"] == 4
    assert pod["containers"][0]["resources"] == {
        "limits": {resource: "4"},
        "requests": {"cpu": "6"},
    }
    labels = ["tpu-v5-lite-podslice", "4x4"] if generation else []
    assert list(pod.get("nodeSelector", {}).values()) == labels


TPU_SLICE = [
    "accelerator=tpu",
    "accelerator.generation=v5e",
    "topology.nodes=4",
    "topology.devices_per_process=4",
]


def test_the_pods_of_a_tpu_slice_have_one_node_pool_to_themselves():
    template = job_of(*TPU_SLICE)["spec"]["template"]
    affinity = template["spec"]["affinity"]
    (together,) = affinity["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    (apart,) = affinity["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert together["topologyKey"] == apart["topologyKey"] == "cloud.google.com/gke-nodepool"
    assert together["labelSelector"]["matchLabels"] == template["metadata"]["labels"]
    assert "affinity" not in job_of(*TPU_SLICE, "topology.nodes=1")["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("word", "said"),
    [("accelerator.slices=2", "several TPU slices"), ("topology.spares=1", "topology.spares=0")],
)
def test_kubernetes_refuses_several_tpu_slices_and_tpu_spares(word, said):
    with pytest.raises(launcher.LaunchError, match=said):
        job_of(*TPU_SLICE, word)


@pytest.mark.parametrize(
    ("word", "visible"),
    [
        ("accelerator=auto", "void"),
        ("accelerator=cpu", "void"),
        ("accelerator=cuda", None),
        ("backend.patch={containers: [{resources: {limits: {nvidia.com/mig-1g.5gb: 1}}}]}", None),
        ("backend.patch={containers: [{resources: {claims: [{name: mine}]}}]}", None),
        ("backend.patch={containers: [{env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}]}]}", "all"),
    ],
)  # fmt: skip
def test_a_container_that_requests_no_gpu_is_shown_none(word, visible):
    found = []
    for container in job_of(word)["spec"]["template"]["spec"]["containers"]:
        env = {each["name"]: each.get("value") for each in container["env"]}
        found.append(env.get("NVIDIA_VISIBLE_DEVICES"))
    assert found == [visible, "void"]


def test_the_results_container_gets_the_main_containers_security_context():
    job = job_of("backend.patch={containers: [{securityContext: {runAsUser: 1000}}]}")
    containers = job["spec"]["template"]["spec"]["containers"]
    assert [each["securityContext"] for each in containers] == [{"runAsUser": 1000}] * 2


def test_a_patch_that_removes_the_containers_is_refused():
    with pytest.raises(launcher.LaunchError, match="removes the container"):
        job_of("backend.patch={containers: null}")


def test_a_queue_volumes_and_a_patch():
    job = job_of(
        "backend.queue=lab",
        "backend.volumes=['data:/data:ro','/scratch:/scratch']",
        "backend.patch={priorityClassName: low, containers: [{env: [{name: A, value: b}]}]}",
    )
    pod = job["spec"]["template"]["spec"]
    assert job["spec"]["suspend"] and "lab" in job["metadata"]["labels"].values()
    assert pod["priorityClassName"] == "low" and len(pod["containers"]) == 2
    assert [each["name"] for each in pod["containers"][0]["env"]][::2] == ["LAUNCH_MACHINE", "A"]
    assert pod["containers"][0]["volumeMounts"][-2]["readOnly"]
    assert pod["volumes"][-1]["hostPath"] == {"path": "/scratch"}
    with pytest.raises(launcher.LaunchError, match="Write CLAIM:/mount"):
        job_of("backend.volumes=[data]")


@pytest.mark.parametrize(
    "words", [["t.py"], ["timeouts.hang=10m", "t.py"], ["timeouts.hang=10m", "--", "t.py"]]
)
def test_an_operators_variables_hold_whatever_is_added(launch, words):
    env = {
        "PET_NNODES": "2",
        "PET_NPROC_PER_NODE": "2",
        "PET_NODE_RANK": "1",
        "PET_MASTER_ADDR": "127.0.0.1",
    }
    launch.write("t.py", "")
    assert launch.plan(*words, env=env)["world_size"] == 4


ROLES_WITH_IMAGES = """
backend: {name: kubernetes, image: train, patch: {containers: [{env: [{name: A, value: a}]}]}}
accelerator: cuda
roles:
  trainer:
    topology: {processes_per_node: 8}
    job: {command: [sleep, 1]}
  judge:
    accelerator: cpu
    backend: {image: judge, cpus_per_process: 3, patch: {containers: [{env: [{name: B, value: b}]}]}}
    job: {command: [sleep, 1]}
"""


def test_a_role_with_its_own_image_asks_only_for_what_it_needs(launch):
    request = launch.plan(launch.write("job.yaml", ROLES_WITH_IMAGES))["request"]
    jobs = [each for each in yaml.safe_load_all(request) if each["kind"] == "Job"]
    judge, trainer = (job["spec"]["template"]["spec"]["containers"][0] for job in jobs[-2:])
    assert (judge["image"], judge["resources"]) == ("judge", {"requests": {"cpu": "3"}})
    assert trainer["resources"] == {"limits": {"nvidia.com/gpu": "8"}}
    assert {"A", "B"} <= {each["name"] for each in judge["env"]}


def test_a_secret_with_a_quote_in_a_roles_setup_is_not_shown_on_slurm(launch):
    setup = """setup: ['export DB_PASSWORD="Zk3n9''Qx7Lm2P"']"""
    text = ROLES_WITH_IMAGES.replace("image: judge, cpus_per_process: 3", setup)
    shown = launch.cli("plan", launch.write("job.yaml", text), "backend=slurm").out
    assert "DB_PASSWORD" in shown and "Qx7Lm2P" not in shown
