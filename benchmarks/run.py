"""Run the benchmarks beside their peers, and print the table in docs/benchmarks.md.

python benchmarks/run.py [NAME ...]
"""

import compileall
import importlib.util
import json
import os
import pickle
import shlex
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from clusters import kubernetes, slurm, ssh
from control import agents, coordinator
from daily import runs, spare, sweep
from files import copying, fetching
from findings import checking, findings
from following import following
from hydra_trials import hydra_trials
from measure import (
    LAUNCH,
    PROGRAMS,
    ROUNDS,
    TORCHRUN,
    Row,
    faster,
    free_port,
    medians,
    output,
    running,
    seconds,
)
from roles import roles
from store import store
from stragglers import stragglers
from watching import rerun, rerun_over_ssh, reruns

EIGHT, DDP = "--nproc-per-node=8", PROGRAMS / "ddp.py"


def race(what: str, *words: object) -> Row:
    times = medians(lambda: seconds(*LAUNCH, *words), lambda: seconds(*TORCHRUN, *words))
    return faster(what, "torchrun", *times)


def start() -> list[Row]:
    row = race("8 DDP ranks: start, one step with AdamW, exit", EIGHT, DDP, "exit")
    alone = {
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    (floor,) = medians(lambda: seconds(sys.executable, DDP, "exit", OMP_NUM_THREADS="1", **alone))
    ratio = float(row.ours.split()[0]) / floor
    return [
        row,
        Row(
            "The same, against one cold process",
            row.ours,
            f"python {floor:.2f} s",
            f"{ratio:.2f}x the time",
        ),
    ]


def true() -> list[Row]:
    return [race("8 ranks of `true`", EIGHT, "--no-python", "true")]


def transformers() -> list[Row]:
    if not importlib.util.find_spec("transformers"):
        return []
    return [race("8 ranks of a `transformers` script", EIGHT, PROGRAMS / "language_model.py")]


def restart() -> list[Row]:
    def recovery(launcher: list[object], **env: str) -> float:
        text = output(*launcher, EIGHT, "--max-restarts=1", DDP, "die", **env)
        last = dict(
            line.split() for line in text.splitlines() if line.startswith(("stepped", "dying"))
        )
        return float(last["stepped"]) - float(last["dying"])

    # Without that variable, torchrun's second attempt reads the first one's gloo addresses.
    times = medians(
        lambda: recovery(LAUNCH), lambda: recovery(TORCHRUN, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    )
    return [faster("From a rank's death to the next attempt's first step", "torchrun", *times)]


def memory() -> list[Row]:
    sizes = []
    for launcher in (LAUNCH, TORCHRUN):
        with running(*launcher, EIGHT, DDP, "idle", until="stepped") as (process, _):
            time.sleep(3)
            everyone = [process, *process.children(recursive=True)]
            agents = [each for each in everyone if "--agent" in each.cmdline()]
            own = sum(each.memory_info().rss for each in (process, *agents))
            sizes.append(
                (own / 2**20, sum(each.memory_full_info().pss for each in everyone) / 2**20)
            )
            for agent in agents:
                before = Path(f"/proc/{agent.pid}/schedstat").read_text()
                time.sleep(20)
                after = Path(f"/proc/{agent.pid}/schedstat").read_text()
                idle = (int(after.split()[0]) - int(before.split()[0])) / 20e9
    names = (
        "Memory (RSS) of the launcher's own processes",
        "Memory (PSS) of a whole idle 8-rank job",
    )
    rows = [
        Row(n, f"{a:.0f} MiB", f"torchrun {b:.0f} MiB", f"{a / b:.2f}x")
        for n, a, b in zip(names, *sizes, strict=True)
    ]
    return [*rows, Row("CPU of an idle agent with 8 ranks", f"{idle:.2%} of a core", "", "")]


def leaks() -> list[Row]:
    Path("again.py").write_text(
        "import os, time\nn = int(os.environ['LAUNCH_ATTEMPT'])\nprint('attempt', n)\n"
        "time.sleep(3 * (n in (5, 55)))\nexit(n < 55 and os.environ['RANK'] == '0')"
    )

    def census(process: psutil.Process) -> tuple[int, int, float]:
        time.sleep(1)
        own = [process, *process.children()]
        return (
            len(process.children(recursive=True)),
            sum(p.num_fds() for p in own),
            sum(p.memory_info().rss for p in own) / 2**20,
        )

    with running(
        *LAUNCH, EIGHT, "--max-restarts=55", "restart.backoff=0", "again.py", until="attempt 5"
    ) as (
        process,
        _,
    ):
        before = census(process)
        next(line for line in process.stdout if "attempt 55" in line)
        grown = [b - a for a, b in zip(before, census(process), strict=True)]
    return [
        Row(
            "Growth over 50 restarts",
            "{:+} processes, {:+} descriptors, {:+.1f} MiB".format(*grown),
            "",
            "",
        )
    ]


def observation() -> list[Row]:
    for name in "ab":
        os.mkfifo(name)
    baton = os.open("a", os.O_RDWR)
    os.write(baton, b".")  # each pair of jobs leaves it there again

    def loop(launcher: list[object], names: str) -> dict[str, float]:
        return json.loads(output(*launcher, "--nproc-per-node=2", PROGRAMS / "loop.py", *names))

    with ThreadPoolExecutor() as pool:
        runs = [list(pool.map(loop, (LAUNCH, TORCHRUN), ("ab", "ba"))) for _ in range(ROUNDS)]
    os.close(baton)

    def median(key: str, launcher: int = 0) -> float:
        return statistics.median(run[launcher][key] for run in runs)

    ours, theirs, wrapper, share = (
        median("step"),
        median("step", 1),
        median("wrapper"),
        median("share"),
    )
    return [
        Row(
            "A DDP step, observed",
            f"{ours * 1e3:.2f} ms",
            f"torchrun {theirs * 1e3:.2f} ms",
            f"{statistics.median(a['step'] / b['step'] for a, b in runs) - 1:+.1%}",
        ),
        Row("CPU spent watching that loop", f"{share:.2%} of a core", "", ""),
        Row("Added to each of a run of collectives from Python", f"{wrapper * 1e6:.0f} µs", "", ""),
        Row("Added to a single one after 20 steps", f"{median('cold') * 1e6:.0f} µs", "", ""),
    ]


def logs() -> list[Row]:
    Path("chatty.py").write_text(
        "for n in range(100_000): print(f'step {n} of a chatty rank, with a loss of 0.123456')"
    )

    Path("flood.py").write_text(
        "import sys, time\nbegan = time.perf_counter()\n"
        "for n in range(300_000): sys.stdout.write('x' * 99 + '\\n')\n"
        "open('took', 'w').write(str(time.perf_counter() - began))"
    )

    def rate(launcher: list[object]) -> float:
        began = time.perf_counter()
        text = output(*launcher, EIGHT, "--tee=3", "--log-dir=logs", "chatty.py")
        assert launcher is not LAUNCH or text.count("0.123456\n") == 800_000
        return time.perf_counter() - began

    def flood(launcher: list[object]) -> float:
        """The rank's own time, which leaves out the launcher's start."""
        output(*launcher, "--nproc-per-node=1", "--tee=3", "--log-dir=logs", "flood.py")
        return float(Path("took").read_text())

    return [
        faster(
            "8 ranks print 800,000 lines to files and console",
            "torchrun --tee",
            *medians(lambda: rate(LAUNCH), lambda: rate(TORCHRUN)),
        ),
        faster(
            "One rank's time to print 30 MB",
            "torchrun --tee",
            *medians(lambda: flood(LAUNCH), lambda: flood(TORCHRUN)),
        ),
    ]


def scale() -> list[Row]:
    def growth(what: str, command, large: int) -> Row:
        big, small = medians(
            lambda: seconds(*command(large)), lambda: seconds(*command(round(large / 10)))
        )
        return Row(
            what,
            f"{big:.2f} s",
            f"a tenth of the size {small:.2f} s",
            f"{big / small:.1f}x the time",
        )

    return [
        growth(
            "`launch plan --json`, 16,384 ranks",
            lambda n: [*LAUNCH, "plan", "--json", f"--nnodes={n}", EIGHT, DDP],
            2048,
        ),
        growth(
            "256 local ranks of `true`",
            lambda n: [*LAUNCH, f"--nproc-per-node={n}", "--no-python", "true"],
            256,
        ),
    ]


def analyze() -> list[Row]:
    entries = [
        {
            "record_id": n, "process_group": ("0", "default_pg"), "collective_seq_id": n + 1, "p2p_seq_id": 0, "op_id": n,
            "profiling_name": "nccl:all_reduce", "state": "completed", "retired": True, "input_sizes": [[64, n]],
            "input_dtypes": ["Float"], "output_sizes": [[64, n]], "output_dtypes": ["Float"], "time_created_ns": n << 30,
        }
        for n in range(2000)
    ]  # fmt: skip
    entries[-1] |= {"state": "scheduled", "retired": False}
    groups = {"0": {"name": "0", "ranks": str([*range(1024)])}}
    waiting, late = (
        pickle.dumps({"pg_config": groups, "entries": each}) for each in (entries, entries[:-1])
    )
    os.mkdir("dumps")
    for rank in range(1024):
        Path(f"dumps/trace_{rank}").write_bytes(late if rank == 700 else waiting)
    assert json.loads(output(*LAUNCH, "analyze", "dumps", "--json"))["cause"]["ranks"] == [700]
    load = "import gc, pathlib, pickle; gc.disable()\nfor p in pathlib.Path('dumps').iterdir(): pickle.loads(p.read_bytes())"
    ours, loading = medians(
        lambda: seconds(*LAUNCH, "analyze", "dumps"), lambda: seconds(sys.executable, "-c", load)
    )
    return [
        Row(
            "`launch analyze`, 1,024 ranks x 2,000 entries",
            f"{ours:.2f} s",
            f"only loading {loading:.2f} s",
            f"{ours / loading:.2f}x the time",
        )
    ]


def jax() -> list[Row]:
    program = PROGRAMS / "gather.py"

    def loop() -> float:
        each = shlex.join([sys.executable, str(program), f"127.0.0.1:{free_port()}"])
        return seconds(
            "sh",
            "-c",
            f"for n in 0 1 2 3 4 5 6 7; do {each} $n & done; wait",
            JAX_PLATFORMS="cpu",
            OMP_NUM_THREADS="1",
        )

    times = medians(lambda: seconds(*LAUNCH, "accelerator=cpu", EIGHT, program), loop)
    return [faster("8 JAX processes: start, one collective, exit", "shell loop", *times)]


def pytest() -> list[Row]:
    command = [sys.executable, "-m", "pytest", shutil.copy(PROGRAMS / "twenty_tests.py", "."), "-k"]
    (ours,) = medians(lambda: seconds(*command, "ours"))
    return [faster("Twenty 4-rank gloo tests", "mp.spawn", ours, seconds(*command, "theirs"))]


def main() -> None:
    everything = (
        start,
        true,
        transformers,
        jax,
        restart,
        rerun,
        rerun_over_ssh,
        reruns,
        slurm,
        ssh,
        kubernetes,
        roles,
        fetching,
        copying,
        pytest,
        logs,
        memory,
        observation,
        leaks,
        store,
        scale,
        coordinator,
        agents,
        following,
        analyze,
        runs,
        sweep,
        hydra_trials,
        spare,
        stragglers,
        findings,
        checking,
    )
    known = {benchmark.__name__: benchmark for benchmark in everything}
    if unknown := set(sys.argv[1:]) - known.keys():
        raise SystemExit(f"no benchmark {', '.join(unknown)}; choose from {', '.join(known)}")
    # pip did this for the peers. A checkout has no bytecode if PYTHONDONTWRITEBYTECODE is set.
    package = Path(importlib.util.find_spec("launcher").origin).parent
    for folder in (package, package / "plugins"):
        compileall.compile_dir(folder, quiet=1)
    print("| What | launch | Beside | Ratio |\n|---|---|---|---|", flush=True)
    for name in sys.argv[1:] or known:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            for row in known[name]():
                print(f"| {' | '.join(row)} |", flush=True)
            os.chdir("/")


if __name__ == "__main__":
    main()
