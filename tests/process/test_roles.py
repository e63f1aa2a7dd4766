"""Several programs in one job, with one verdict. The `launch` fixture checks that none is left."""

import importlib.util
import json
import os
import re
import signal
from pathlib import Path

import psutil
import pytest
import yaml
from harness import free_port, line_of, wait_until
from hosts_here import tree
from roles import CLIENT, log, pids, two_roles

pytestmark = pytest.mark.thorough


def needs(package):
    is_missing = not importlib.util.find_spec(package)
    return pytest.mark.skipif(is_missing, reason=f"needs {package}, which `./dev slow` installs")


def test_the_trainer_gets_the_address_and_its_success_ends_the_service(launch):
    run = launch(two_roles(launch))
    assert [log(run, "trainer", rank) for rank in (0, 1)] == ["answer\n"] * 2
    assert "[trainer 1] answer" in run.out and "trainer waits for server, which is" in run.err
    endings = [(each["role"], each["rank"], each["exit_code"]) for each in run.report["ranks"]]
    assert endings == [("server", 0, -15), ("trainer", 0, 0), ("trainer", 1, 0)]
    assert launch.cli("logs", run.dir, "--role=trainer", "--rank=1").out == "answer\n"
    assert "Did you mean server?" in launch.refuses("logs", run.dir, "--role=servr")
    launch.cli("resume", run.dir, "roles.trainer.topology.processes_per_node=3")
    assert log(run, "trainer", 2, attempt=1) == "answer\n"


FAULTS = {
    "crashes": ("exception", 1), "wedges": ("hang", 1), "never gets ready": ("start_failed", 1),
    "is killed": ("signal", 137), "exits": ("early_exit", 1), "dies early": ("exception", 1),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_a_server_is_blamed_for_what_befalls_it(launch, fault):
    kind, code = FAULTS[fault]
    limits = ["timeouts.hang=3", *["roles.server.ready.timeout=3"] * ("never" in fault)]
    run = launch(two_roles(launch), f"job.env.SERVER={fault}", *limits, code=code)
    assert (run.cause["role"], run.cause["replica"], run.cause["kind"]) == ("server", 0, kind)
    assert re.search(r"role +server\n", run.err) and "attempt_0/server/0" in run.err
    if f"# {fault}" in Path("server.py").read_text():
        assert run.cause["location"]["line"] == line_of("server.py", f"# {fault}")
    if fault == "wedges":
        assert f"client.py:{line_of('client.py', '# asks')}" in run.cause["summary"]
        assert run.cause["last_lines"].endswith("working")
    if fault in ("never gets ready", "dies early"):
        assert "trainer" not in pids(run)


@pytest.mark.parametrize(
    ("probe", "why"),
    [
        (f"port={free_port()}", "gives: Connection refused"),
        ("command=no-such", "code 127"),
        ("log=up", "not printed"),
    ],
    ids=["port", "command", "log"],
)
def test_the_verdict_says_why_a_role_is_not_ready(launch, probe, why):
    job = shell_roles(launch, server=("sleep 600", {"service": True}), trainer="sleep 600")
    run = launch(job, f"roles.server.ready.{probe}", "roles.server.ready.timeout=1", code=1)
    assert why in run.cause["summary"]


def test_a_server_that_is_killed_for_memory_is_blamed(launch, memory_limit):
    run = launch(two_roles(launch), "job.env.SERVER=eats memory", before=memory_limit, code=137)
    assert (run.cause["role"], run.cause["kind"]) == ("server", "out_of_memory")


def test_a_trainer_that_raises_is_blamed(launch):
    run = launch(two_roles(launch), "job.env.CLIENT=raises", code=1)
    assert (run.cause["role"], run.cause["location"]["line"]) == (
        "trainer",
        line_of("client.py", "# raises"),
    )
    launch.cli("report", "--html", run.dir)
    assert "listening" in (run.dir / "report.html").read_text()


def test_by_default_all_roles_restart_together_on_the_same_ports(launch):
    run = launch(two_roles(launch), "job.env.SERVER=is killed", "restart.max=1")
    plans = [run.dir / f"attempt_{number}/trainer/plan.json" for number in (0, 1)]
    first, second = (json.loads(plan.read_text())["ranks"][0]["command"] for plan in plans)
    assert first == second and log(run, "trainer", attempt=1) == "answer\n"


def test_an_idle_service_is_not_hung_and_every_command_knows_the_roles(launch):
    words = [two_roles(launch), "job.env.CLIENT=waits", "timeouts.hang=1", "timeouts.stall=1"]
    run = launch.start(*words).until("] answer", 2)

    def states():
        ranks = json.loads(launch.cli("top", "--json", run.dir).out)["ranks"]
        return [(each["gang"], each["state"]) for each in ranks]

    wait_until(lambda: states() == [("server", "running"), *[("trainer", "running")] * 2])
    wait_until(lambda: re.search(r"trainer +1 .*client\.py:6", launch.cli("top", run.dir).out))
    assert re.findall(r"role +(\w+)", launch.cli("dump", run.dir).out) == ["trainer", "server"]
    assert "trainer: attempt 0, 2 ranks" in launch.cli("status", run.dir).out
    launch.write("go", "")
    assert not run.wait(0).events("stall")


def test_a_connection_that_is_only_open_is_no_wait_for_the_server(launch):
    job = two_roles(launch)
    source = """
        import socket, subprocess, sys
        idle = socket.create_connection(sys.argv[1].split(":"))
        subprocess.run(["sleep", "3"], capture_output=True)
    """
    launch.write("client.py", source)
    assert not launch(job, "timeouts.hang=1.5").events("stall")


def test_a_wait_on_a_socket_with_a_timeout_is_seen_too(launch):
    job = two_roles(launch)
    launch.write("client.py", CLIENT.replace("(sys.argv[1])", "(sys.argv[1], timeout=600)"))
    assert launch(job, "job.env.SERVER=wedges", "timeouts.hang=2", code=1).cause["role"] == "server"


def shell_roles(launch, **roles):
    """Each is a script, or a script and more of the role's keys."""
    pairs = {name: each if isinstance(each, tuple) else (each, {}) for name, each in roles.items()}
    tree = {n: keys | {"job": {"command": ["sh", "-c", text]}} for n, (text, keys) in pairs.items()}
    return launch.write("job.yaml", json.dumps({"framework": "none", "roles": tree}))


def test_a_role_that_waits_for_anothers_end_neither_starts_early_nor_stops_its_restarts(launch):
    train = "[ $LAUNCH_REPLICA$LAUNCH_ATTEMPT != 10 ] || exit 3; (sleep 1; touch saved$LAUNCH_REPLICA) &"
    job = shell_roles(
        launch,
        trainer=(train, {"replicas": 2, "restart": {"scope": "replica", "max": 1}}),
        evaluator=("ls saved*", {"after": ["trainer"]}),
    )
    assert log(launch(job), "evaluator") == "saved0\nsaved1\n"


@pytest.mark.parametrize("script", ["touch weights", "true"])
def test_a_role_that_ends_is_ready_only_if_its_probe_says_so(launch, script):
    probe = {"ready": {"command": "test -e weights"}}
    job = shell_roles(launch, prepare=(script, probe), trainer=("true", {"after": ["prepare"]}))
    run = launch(job, code=int(script == "true"))
    assert ("trainer" in pids(run)) != ("prepare has ended without getting ready" in run.err)


def test_colours_do_not_hide_a_ready_line_and_a_rough_stop_is_noted(launch):
    serve = r'trap "exit 5" TERM; printf "running on \033[1mhttp\033[0m\n"; sleep 600 & wait'
    keys = {"service": True, "ready": {"log": "running on http"}}
    run = launch(shell_roles(launch, server=(serve, keys), trainer=("true", {"after": ["server"]})))
    assert run.report["notes"] == ["server exited with code 5 as it was being stopped"]


def test_a_wait_is_followed_through_a_router(launch):
    router = """
        import socket, sys
        client = socket.create_server(("", int(sys.argv[1]))).accept()
        engine = socket.create_connection(sys.argv[2].split(":"))
        engine.send(b"GET /work HTTP/1.0\\r\\n\\r\\n"), engine.recv(1)
    """
    launch.write(
        "router.py", router.replace(".accept()", "; print('up'); client = client.accept()")
    )
    role = {"service": True, "ports": ["http"], "after": ["server"], "ready": {"log": "up"}}
    role["job"] = {"command": ["router.py", "${port:http}", "${address:server.http}"]}
    job = yaml.safe_load(Path(two_roles(launch)).read_text())
    job["roles"]["router"] = role
    job["roles"]["trainer"] = {
        "after": ["router"],
        "job": {"command": ["client.py", "${address:router.http}"]},
    }
    run = launch(
        launch.write("job.yaml", json.dumps(job)),
        "job.env.SERVER=wedges",
        "timeouts.hang=3",
        code=1,
    )
    assert (
        run.cause["role"] == "server" and "router itself waits for server" in run.cause["summary"]
    )


def test_a_time_limit_is_about_a_role_that_was_running(launch):
    job = shell_roles(launch, evaluator=("true", {"after": ["trainer"]}), trainer="sleep 600")
    assert launch(job, "timeouts.job=1", code=124).cause["role"] == "trainer"


def test_a_service_has_failed_when_any_of_its_ranks_exits(launch):
    two = {"service": True, "topology": {"processes_per_node": 2}}
    job = shell_roles(launch, server=("[ $RANK = 0 ] || sleep 600", two), trainer="sleep 600")
    assert launch(job, code=1).blame == ("early_exit", [0])


def test_a_broken_connection_is_not_blamed_on_a_role_that_it_never_called(launch):
    launch.write("t.py", "raise ConnectionResetError('upload')")
    job = shell_roles(
        launch,
        worker=(
            "[ $LAUNCH_ATTEMPT = 1 ] && touch up && sleep 600",
            {"restart": {"scope": "role", "max": 3}},
        ),
        trainer="until [ -e up ]; do sleep 0.05; done; exec python3 t.py",
    )
    assert launch(job, code=1).cause["role"] == "trainer"


def test_a_service_outlives_the_trainers_last_save(launch):
    job = two_roles(launch)
    source = """
        import signal, sys, time, urllib.request
        def save(*_): time.sleep(0.5), print(urllib.request.urlopen("http://" + sys.argv[1]).status), sys.exit(1)
        signal.signal(signal.SIGINT, save), print("training"), time.sleep(600)
    """
    launch.write("client.py", source)
    run = launch.start(job, env={"no_proxy": "*"}).until("training", 2)
    run.send(signal.SIGINT)
    assert run.wait(130).report["state"] == "cancelled" and log(run, "trainer") == "training\n200\n"


REPLICAS = """
framework: none
roles:
  worker:
    replicas: 3
    restart: {max: 1}
    job:
      command: [sh, -c, '(setsid sleep 600 & echo $!); echo ${replica} $MASTER_PORT; until [ -e go ]; do sleep 0.05; done']
  other:
    job: {command: [sh, -c, 'echo up; until [ -e go ]; do sleep 0.05; done']}
timeouts: {shutdown: 1}
"""


@pytest.mark.parametrize(
    ("scope", "restarted"),
    [("replica", {"worker.1"}), ("role", {"worker.0", "worker.1", "worker.2"})],
)
def test_a_restart_touches_no_process_outside_its_scope(launch, scope, restarted):
    run = launch.start(launch.write("job.yaml", REPLICAS), f"roles.worker.restart.scope={scope}")
    workers = [f"worker.{number}" for number in range(3)]
    wait_until(lambda: len(pids(run)) == 4 and all(log(run, w).count("\n") == 2 for w in workers))
    before, said = pids(run), {name: log(run, name).split() for name in workers}
    assert [words[1] for words in said.values()] == ["0", "1", "2"]
    assert len({words[2] for words in said.values()}) == 3
    os.kill(before["worker.1"], signal.SIGKILL)
    wait_until(lambda: all(log(run, name, attempt=1) for name in restarted))
    wait_until(lambda: {name for name in before if pids(run)[name] != before[name]} == restarted)
    assert {name for name in workers if not psutil.pid_exists(int(said[name][0]))} == restarted
    os.kill(pids(run)["worker.1"], signal.SIGKILL)
    assert (run.wait(137).cause["role"], run.cause["replica"]) == ("worker", 1)
    assert "all 1 restarts" in run.err and "role     worker, replica 1" in run.err


PRIME_RL = """
framework: none
roles:
  prefill: &engine
    service: true
    replicas: 2
    ports: [http]
    ready: {log: listening}
    job: {command: [server.py, "${port:http}"]}
  decode: *engine
  router:
    service: true
    beside: prefill
    after: [prefill, decode]
    ready: {command: 'test -e "$LAUNCH_RUN_DIR/routing"'}
    job:
      command: [sh, -c, 'echo "$@"; env; touch $LAUNCH_RUN_DIR/routing; sleep 600', -,
                "--prefill=${each:prefill.http}", "${addresses:decode.http}"]
  data:
    job: {command: [sh, -c, 'sleep 0.3; echo prepared >$LAUNCH_RUN_DIR/data']}
  trainer:
    after: [router, data]
    job: {command: [sh, -c, 'cat $LAUNCH_RUN_DIR/data; echo ${host:orchestrator} $LAUNCH_ROLE']}
  orchestrator:
    beside: trainer
    job: {command: [sh, -c, 'until [ -e go ]; do sleep 0.05; done; echo ${host:trainer}']}
"""


def test_engines_a_router_and_two_roles_that_must_both_finish(launch):
    two_roles(launch)
    run = launch.start(launch.write("job.yaml", PRIME_RL), env={"RANK": "7"})
    wait_until(lambda: [e for e in run.events("attempt_ended") if e.get("gang") == "trainer"])
    assert log(run, "trainer") == "prepared\n127.0.0.1 trainer\n" and not run.events("finished")
    launch.write("go", "")
    assert log(run.wait(0), "orchestrator") == "127.0.0.1\n"
    arguments, *variables = log(run, "router").splitlines()
    assert re.fullmatch(r"(--prefill=[\d.]+:\d+ ){2}[\d.]+:\d+,[\d.]+:\d+", arguments)
    of_a_world = r"\w*(RANK|WORLD_SIZE)=|MASTER_|TORCHELASTIC_|LAUNCH_STORE"
    assert not [each for each in variables if re.match(of_a_world, each)]


def test_roles_get_devices_of_their_own_or_none(launch):
    job = """
        framework: none
        job: {command: [sh, -c, 'echo "[$CUDA_VISIBLE_DEVICES]"']}
        roles:
          judge: {accelerator: cpu}
          engine: {topology: {devices_per_process: 2}}
          trainer: {topology: {processes_per_node: 2}}
    """
    gpus = launch.fake_gpus()
    run = launch(launch.write("job.yaml", job), env=gpus)
    seen = [log(run, "judge"), log(run, "engine"), log(run, "trainer"), log(run, "trainer", 1)]
    assert seen == ["[]\n", "[0,1]\n", "[2,3]\n", "[2,3]\n"]
    said = launch.refuses("job.yaml", "roles.judge.accelerator=cuda", env=gpus)
    assert "the roles need 5 GPUs on a node (judge 1, engine 2, trainer 2)" in said


def test_roles_run_on_hosts_and_their_logs_and_files_come_home(launch, here):
    job = two_roles(launch)
    Path("client.py").write_text(
        Path("client.py").read_text()
        + "open(os.environ['LAUNCH_RUN_DIR'] + '/model', 'w').write('1')"
    )
    run = launch(job, *here("a", "b"), "job.env.SERVER=is killed", "restart.max=1")
    assert log(run, "trainer", 1, attempt=1) == "answer\n" and tree(run.dir) == {"model": "1"}
    assert "working" in log(run, "server") and "[trainer 0] answer" in run.out


def test_the_recipe_trains_on_its_servers_rewards(launch):
    mean = re.findall(r"mean ([\d.]+)", launch("+recipe=reward_server").out)[-1]
    assert abs(float(mean) - 3) < 0.3


@pytest.mark.slow
@needs("torchft")
def test_torchfts_other_groups_go_on_stepping_while_one_restarts(launch):
    run = launch.start("+recipe=torchft", "roles.trainer.job.args.steps=1000000")
    run.until("3 groups", 3)
    before = pids(run)
    os.kill(before["trainer.1"], signal.SIGKILL)
    wait_until(lambda: "3 groups" in log(run, "trainer.1", attempt=1))
    assert {name for name in before if pids(run)[name] != before[name]} == {"trainer.1"}
    assert all("2 groups" in log(run, name) for name in ("trainer.0", "trainer.2"))
    run.send(signal.SIGTERM)
    assert run.wait(143).report["attempts"] == 2


RAY = """
framework: none
job: {env: {RAY_USAGE_STATS_ENABLED: 0, RAY_TMPDIR: "${oc.env:SHORT}"}}
roles:
  head:
    service: true
    ports: [gcs]
    ready: {log: Ray runtime started}
    job:
      command: [-m, ray.scripts.scripts, start, --head, --block, "--port=${port:gcs}", --num-cpus=0,
                --include-dashboard=false, --object-store-memory=80000000, "--node-ip-address=${host:head}"]
  worker:
    service: true
    after: [head]
    ready: {log: Ray runtime started}
    job:
      command: [-m, ray.scripts.scripts, start, --block, "--address=${address:head.gcs}", --num-cpus=1,
                --object-store-memory=80000000, "--node-ip-address=${host:worker}"]
  driver:
    beside: head
    after: [worker]
    job: {command: [driver.py, "${address:head.gcs}"]}
"""


@pytest.mark.slow
@needs("ray")
def test_a_ray_cluster_lasts_as_long_as_its_driver(launch, tmp_path_factory):
    source = """
        import os, sys, ray
        ray.init(sys.argv[1])
        print(ray.get(ray.remote(lambda: os.environ["LAUNCH_ROLE"]).remote())), sys.exit(7)
    """
    launch.write("driver.py", source)
    # Ray looks for a route to the outside, and the paths of its sockets must be short.
    alone = [
        "unshare",
        "-nm",
        "sh",
        "-c",
        'ip link set lo up; mount -t tmpfs - /mnt; exec "$@"',
        "-",
    ]
    env = {"SHORT": "/mnt", "RAY_AUTH_TOKEN": launch.mark}
    run = launch(launch.write("job.yaml", RAY), env=env, before=alone, code=7)
    assert run.cause["role"] == "driver" and log(run, "driver").endswith("worker\n")
