"""Roles in the config: what they inherit, where they are placed, and what is refused."""

from pathlib import Path

import pytest

from launcher.client.stored import as_yaml
from launcher.config.compose import compose
from launcher.config.overrides import expand
from launcher.errors import LaunchError
from launcher.model.gangs import gangs_of
from launcher.registry import installed

JOB = """\
job: {env: {A: 1}, args: {lr: 0.1}}
timeouts: {hang: 5}
roles:
  server:
    service: true
    ports: [http]
    job: {command: [s.py, "${port:http}"], env: {B: 2}}
  trainer:
    after: [server]
    topology: {processes_per_node: 4}
    job: {command: [t.py, "${address:server.http}", '\\${port:http}']}
"""


def config(*words, text=JOB):
    Path("job.yaml").write_text(text)
    return compose(installed(), expand(list(words), False)[0], Path("job.yaml"))


def places(*words):
    return {gang.name: gang.nodes for gang in gangs_of(config(*words))}


def test_a_role_is_the_config_with_some_keys_overridden():
    found = config("roles.trainer.job.args.optim.lr=1e-3", "roles.server.accelerator=cpu")
    server, trainer = found.of_role("server"), found.of_role("trainer")
    assert (server.job.env, trainer.job.env) == ({"A": "1", "B": "2"}, {"A": "1"})
    assert trainer.job.args == {"lr": "0.1", "optim.lr": "1e-3"}
    assert (server.timeouts.hang, trainer.timeouts.hang) == (None, 5)
    assert trainer.job.command[2] == "${port:http}" and found.devices_for(0) == 4


def test_a_stored_config_gives_the_same_roles_and_takes_overrides():
    first = config("roles.server.replicas=1", "roles.trainer.logs.prefix=${role}: ")
    assert config(text=as_yaml(first)) == first
    again = config("job.args.lr=0.2", text=as_yaml(first))
    assert again.of_role("trainer").job.args == {"lr": "0.2"}


def test_a_roles_secret_is_not_stored():
    stored = as_yaml(config("roles.server.job.args.api_key=Zk3n9Qx7Lm2Pw8Rt"))
    assert "Zk3n9" not in stored
    with pytest.raises(LaunchError, match=r"roles\.server\.job\.args\.api_key=VALUE"):
        config(text=stored)


@pytest.mark.parametrize(
    ("words", "server", "trainer"),
    [
        ("", (0,), (0,)),
        ("accelerator.count=5", (0,), (0,)),
        ("accelerator.count=4", (1,), (0,)),
        ("accelerator.count=4 roles.server.accelerator=cpu", (0,), (0,)),
        ("topology.nodes=2", (1,), (0,)),
        ("roles.trainer.topology.nodes=4 roles.server.own_nodes=true", (0,), (1, 2, 3, 4)),
        ("roles.trainer.topology.nodes=3 roles.server.beside=trainer.last", (2,), (0, 1, 2)),
        ("roles.trainer.topology.nodes=2 roles.server.beside=trainer.every", (0, 1), (0, 1)),
    ],
)
def test_roles_share_nodes_where_they_fit(words, server, trainer):
    assert places(*words.split()) == {"server": server, "trainer": trainer}


def test_the_replicas_of_a_role_share_its_own_nodes():
    found = places(
        "roles.trainer.replicas=4", "roles.trainer.own_nodes=true", "accelerator.count=8"
    )
    assert list(found.values()) == [(2,), (0,), (0,), (1,), (1,)]


def test_replicas_are_spread_over_the_nodes():
    found = places("roles.trainer.replicas=3", "topology.nodes=3")
    assert [found[f"trainer.{number}"] for number in range(3)] == [(0,), (1,), (2,)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("roles.server.after=[trainer]", "go round in a circle"),
        ("roles.trainer.after=[servr]", "servr, which is no role. Did you mean server?"),
        ("roles.server.ports=[web]", "names a port that this role lacks"),
        ("roles.trainer.job.env.U=${host:nobody}", "nobody, which is no role"),
        ("roles.trainer.job.env.U=${address:server}", "Write ${address:ROLE.PORT}"),
        ("roles.server.replicas=2", "${addresses:server.http} lists them all"),
        ("roles.trainer.service=true", "every role is a service"),
        ("accelerator.count=3", "trainer needs 4 devices on a node"),
        ("accelerator.count=4 topology.nodes=1", "no room for the role server on 1 node"),
        ("roles.trainer.replica=2", "Did you mean replicas?"),
        ("roles.trainer.job.comand=x", "in the role trainer, there is no key job.comand"),
        ("roles.trainer.timeouts.hang=soon", "in the role trainer, timeouts.hang cannot be"),
        ("roles.trainer.timeouts.job=5", "timeouts.job is for the whole job"),
        ("roles.trainer.store=file", "store is for the whole job"),
        ("roles.server.ready.port=htp", "Did you mean http?"),
        ("roles.server.ready.path=/health", "needs ready.port too"),
        ("roles.traner.job.args.lr=1", "nothing to run. Did you mean trainer?"),
        ("roles.trainer=3", "roles.trainer has no keys"),
        ("topology.nodes=1:2", "needs one number in topology.nodes"),
        ("roles.server.accelerator=tpu roles.trainer.accelerator=cuda", "ask for cuda and tpu"),
    ],
)
def test_bad_input_is_refused_with_its_cause(words, message):
    with pytest.raises(LaunchError) as refusal:
        config(*words.split())
    assert message in str(refusal.value)


def test_an_address_is_refused_without_roles():
    with pytest.raises(LaunchError, match="is for a job with roles"):
        config("job.env.U=${port:http}", text="")


ON_KUBERNETES = ("backend=kubernetes", "backend.image=train", "roles.server.backend.image=serve")


def test_a_role_with_its_own_image_has_its_own_node_and_is_stored_so():
    found = config(*ON_KUBERNETES, "roles.server.backend.setup=['export HF_TOKEN=Zk3n9Qx7Lm2P']")
    assert places(*ON_KUBERNETES) == {"server": (0,), "trainer": (1,)}
    assert found.of_role("server").backend.extra["image"] == "serve"
    assert "Zk3n9" not in as_yaml(found)
    assert config(text=as_yaml(config(*ON_KUBERNETES))) == config(*ON_KUBERNETES)


def test_roles_with_the_same_image_share_a_node():
    assert places(*ON_KUBERNETES, "roles.trainer.backend.image=serve")["trainer"] == (0,)
    assert places(*ON_KUBERNETES, "roles.trainer.beside=server")["trainer"] == (0,)


def test_a_file_with_a_roles_image_runs_on_one_local_node():
    text = JOB.replace("service: true", "service: true\n    backend: {image: serve}")
    assert config(text=text).topology.nodes == "1"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("roles.server.backend.namespace=x", "backend.namespace is for the whole job"),
        ("roles.server.backend.imag=x", "Did you mean backend.image?"),
        ("roles.server.backend=ssh", "backend is for the whole job"),
        ("topology.nodes=1", "different `backend` keys cannot share one"),
        ("topology.spares=1", "Set topology.spares=0"),
        ("roles.server.beside=trainer", "Leave out backend.image"),
    ],
)
def test_backend_keys_that_a_role_cannot_have_are_refused(words, message):
    with pytest.raises(LaunchError) as refusal:
        config(*ON_KUBERNETES, *words.split())
    assert message in str(refusal.value)


@pytest.mark.parametrize(("nodes", "spread_over"), [(5, 4), (3, 2), (2, 1)])
def test_replicas_with_their_own_image_are_spread_over_their_share(nodes, spread_over):
    words = ["roles.trainer.replicas=4", "roles.trainer.backend.image=x", f"topology.nodes={nodes}"]
    found = places(*ON_KUBERNETES, *words)
    assert len({found[f"trainer.{number}"] for number in range(4)}) == spread_over


def test_a_stored_role_follows_the_image_of_the_one_that_it_is_beside():
    stored = as_yaml(config(*ON_KUBERNETES, "roles.trainer.beside=server"))
    again = config("roles.server.backend.image=newer", text=stored)
    assert again.of_role("trainer").backend.extra["image"] == "newer"
