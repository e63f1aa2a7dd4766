"""Warm start with torch, and above all with `torch._dynamo`, which is imported ahead of its time."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

import pytest
from harness import LIBRARY, ROOT

pytestmark = pytest.mark.thorough


def test_a_collective_that_nobody_awaited_is_finished_at_exit(launch):
    launch.write(
        "t.py",
        """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.ones(1_000_000)
        work = dist.all_reduce(total, async_op=True)
        if dist.get_rank() == 1:
            work.wait()
            print(total[0].item())
        """,
    )
    assert launch("--", "t.py", ranks=2).log(1) == "2.0\n"


def test_training_with_workers_gives_the_same_weights(launch, both):
    launch.write(
        "t.py",
        """
        import multiprocessing, torch, torch.distributed as dist
        from torch.utils.data import DataLoader, DistributedSampler

        def double(x): return 2 * x

        if __name__ == "__main__":
            dist.init_process_group("gloo")
            torch.manual_seed(0)
            data, model = torch.randn(64, 4), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            optimizer = torch.optim.Adam(model.parameters())
            for batch in DataLoader(data, 8, sampler=DistributedSampler(data), num_workers=1):
                model(batch).square().mean().backward()
                optimizer.step()
            print(model.module.weight.tolist())
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(double, [1, 2]))
            dist.destroy_process_group()
        """,
    )
    warm, _ = both("--", "t.py")
    assert "import torch._dynamo" in warm.started["preloaded"] and warm.log().endswith("[2, 4]\n")


def test_a_parallel_torch_op_at_import_does_not_hang_the_ranks(launch):
    launch.write(f"{LIBRARY}/lib.py", "import torch; X = torch.ones(2000, 2000).add(1).sum()")
    launch.write("t.py", "import lib, torch\nprint(torch.ones(2000, 2000).add(1).sum() == lib.X)")
    run = launch(
        "job.preload=[lib]",
        "--",
        "t.py",
        ranks=2,
        env={"PYTHONPATH": LIBRARY, "OMP_NUM_THREADS": "2"},
    )
    assert run.log(1) == "tensor(True)\n"


def test_ranks_and_restarts_draw_their_own_random_numbers(launch):
    launch.write(
        "t.py",
        """
        import os, random, numpy.random, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        print(random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item())
        dist.barrier()
        raise SystemExit(os.environ["LAUNCH_ATTEMPT"] == "0")
        """,
    )
    run = launch("restart.max=1", "--", "t.py", ranks=2)
    assert "import torch" in run.events("ranks_started")[1]["preloaded"]
    logs = [run.log(rank, attempt=attempt) for rank in (0, 1) for attempt in (0, 1)]
    assert len(set(" ".join(logs).split())) == 12


@pytest.mark.slow
def test_a_late_import_appears_when_it_would_and_captures_what_it_would(launch, both):
    launch.write(
        "t.py",
        """
        import gc, os, sys, types, torch, torch.distributed as dist

        def look():
            print("torch._dynamo" in sys.modules, os.getenv("TORCHINDUCTOR_CACHE_DIR"))

        def holders(name, owner):
            for key, value in vars(owner).items():
                if type(value) is types.FunctionType:
                    defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
                    if any(default is dist.group.WORLD for default in defaults):
                        yield f"{name}.{key}"
                elif type(value) is type and value.__module__ == name:
                    yield from holders(f"{name}.{key}", value)

        look()
        dist.init_process_group("gloo")
        torch.optim.SGD([torch.ones(1)])
        look()
        modules = [(name, sys.modules[name]) for name in sorted(sys.modules) if "torch" in name]
        print(sorted(found for name, module in modules for found in holders(name, module)))
        dist.destroy_process_group()
        """,
    )
    warm, _ = both("--", "t.py", ranks=1)
    assert "import torch._dynamo" in warm.started["preloaded"]
    assert warm.log().startswith("False None\nTrue")


def test_a_model_that_outlives_its_group_does_not_deadlock(launch):
    """`DDP_ROUNDS=200` is the long form, which is best run beside other work."""
    for _ in range(int(os.environ.get("DDP_ROUNDS", 1))):
        run = launch(
            "timeouts.job=150", "--", ROOT / "tests/support/outlives_its_group.py", ranks=4
        )
        assert "import torch._dynamo" in run.events("ranks_started")[0]["preloaded"]
        assert run.log(3) == "the group is alive: True\n"


COMPILED = "print(torch.compile(lambda x: x + torch.compiler.is_compiling(), backend='eager')(torch.ones(1)))"


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("print(end='')\nos.environ['TORCHDYNAMO_VERBOSE'] = '1'\ntorch.optim.SGD([torch.ones(1)])\nprint(torch._dynamo.config.verbose)", "t.py:3 sets TORCHDYNAMO_VERBOSE"),
        (f"os.environ.update(json.loads('{{\"TMPDIR\": \"src\"}}'))\n{COMPILED}\nprint(tempfile.gettempdir())", "t.py:2 uses os.environ"),
        ("sys.path.insert(0, input.__name__[:0] + 'src')\nimport profile\nprint(profile.__file__, torch.optim.__name__)", "t.py:2 uses sys.path"),
        (f"logging.config.dictConfig({{'version': 1}})\n{COMPILED}\nprint(logging.getLogger('torch._dynamo').disabled)", "t.py:2 uses logging.config.dictConfig"),
        ("import lib\ntorch.optim.SGD([torch.ones(1)])\nprint(torch._dynamo.config.verbose)", "t.py:2 imports lib, which nobody vouches for"),
    ],
    ids=["variable", "unknown variables", "path", "logging", "unknown package"],
)  # fmt: skip
@pytest.mark.quick_cases("path")
def test_a_program_that_could_change_what_it_reads_imports_it_itself(launch, both, source, why):
    launch.write("src/profile.py", "")
    launch.write(f"{LIBRARY}/lib.py", "import os; os.environ['TORCHDYNAMO_VERBOSE'] = '1'")
    launch.write("t.py", f"import json, logging.config, os, sys, tempfile, torch\n{source}")
    warm, _ = both("--", "t.py", ranks=1)
    assert "import torch" in warm.started["preloaded"] and why in warm.started["late"]


def test_a_change_that_could_not_be_foreseen_is_said_aloud(launch):
    launch.write(
        "t.py",
        """
        import os, torch
        getattr(os, "environ")["TORCHDYNAMO_VERBOSE"] = "1"
        torch.optim.SGD([torch.ones(1)])
        """,
    )
    said = launch("--", "t.py", ranks=2).err
    assert said.count("did not see a later change of TORCHDYNAMO_VERBOSE") == 1


@pytest.mark.slow
def test_code_that_torch_generates_is_each_ranks_own(launch, both):
    launch.write(
        "t.py",
        """
        import sys, torch.distributed.nn
        generated = torch.distributed.nn.api.remote_module._NON_SCRIPTABLE_REMOTE_MODULE_MODULE
        print(len(generated._generated_methods), len(sys.path))
        for folder in filter(lambda entry: "scratch" in entry, sys.path):
            open(f"{folder}/mine", "x")
        """,
    )
    os.mkdir("scratch")
    warm, _ = both("--", "t.py", env={"TMPDIR": str(launch.folder / "scratch")})
    assert "import torch.distributed.nn" in warm.started["preloaded"]
    assert not list(launch.folder.glob("scratch/tmp*"))


@pytest.mark.slow
def test_nothing_complains_at_exit(launch, both):
    launch.write(
        "t.py",
        "import torch\nkept = open('kept', 'w')\ntorch.optim.SGD([torch.ones(1)])\nprint('done')",
    )
    assert both("--", "t.py", ranks=1)[0].log(name="stderr.log") == ""


def has_nanobind_triton():
    triton = importlib.util.find_spec("triton")
    library = triton and Path(triton.origin).with_name("_C") / "libtriton.so"
    return library and subprocess.run(["grep", "-qs", "nanobind: leaked", library]).returncode == 0


@pytest.mark.parametrize(
    ("source", "is_quick", "leaks"),
    [
        ("mine = ir.context()", True, False),
        ("torch.kept = ir.context()", False, False),
        ("ctypes.pythonapi.Py_IncRef(ctypes.py_object(ir.context()))", False, True),
    ],
    ids=["freed", "kept by a library", "really leaked"],
)
@pytest.mark.quick_cases("freed", "really leaked")
def test_nanobind_reports_only_real_leaks_at_exit(launch, source, is_quick, leaks):
    if not has_nanobind_triton():
        pytest.skip("this torch does not come with a triton that is built with nanobind")
    launch.write(
        "t.py",
        f"""
        import atexit, ctypes, sys, torch
        torch.optim.SGD([torch.ones(1)])
        ir = getattr(sys, "modules")["triton._C.libtriton"].ir
        {source}
        atexit.register(print, "Python's handler")
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"C's handler")), None)
        """,
    )
    run = launch("--", "t.py", env={"LAUNCH_DEBUG": "1"})
    assert "import torch._dynamo" in run.events("ranks_started")[0]["preloaded"]
    assert run.log() == "Python's handler\nC's handler\n"
    said = run.log(name="stderr.log")
    assert re.findall(r"nanobind: leaked \d+ instances", said) == (
        ["nanobind: leaked 1 instances"] if leaks else []
    )
    assert ("exiting the slow way" not in said) == is_quick


@pytest.mark.parametrize("where", ["import extension", "print(end='')\nimport extension"])
@pytest.mark.slow
def test_nanobind_does_not_report_what_a_preloaded_module_holds(launch, both, where):
    if not has_nanobind_triton():
        pytest.skip("this torch does not come with a triton that is built with nanobind")
    launch.write(
        f"{LIBRARY}/extension.py",
        "import json\nfrom triton._C.libtriton import ir\njson.held = {'it': ir.context()}",
    )
    launch.write("t.py", f"import json\n{where}")
    warm, _ = both("job.preload=[extension,triton]", "--", "t.py", ranks=1)
    assert warm.log(name="stderr.log") == ""


def test_a_jax_rank_exits_as_quietly_warm_as_cold(launch, both):
    pytest.importorskip("jaxlib")
    launch.write("t.py", "import jax\njax.kept = jax.numpy.ones(2)\nprint(jax.kept.sum())")
    warm, _ = both("accelerator=cpu", "--", "t.py", ranks=1)
    assert warm.log() == "2.0\n" and "nanobind" not in warm.log(name="stderr.log")


@pytest.mark.parametrize("interruption", ["os.getenv('LOCAL_RANK')", "import stranger"])
@pytest.mark.slow
def test_dynamo_is_not_imported_ahead_of_the_rest_of_a_users_package(launch, both, interruption):
    launch.write(f"{LIBRARY}/stranger.py", "print(end='')")
    setting = "os.environ['TORCH_COMPILE_DISABLE'] = '1'"
    launch.write(f"{LIBRARY}/kit.py", f"import os, torch\n{interruption}\n{setting}")
    launch.write(
        "t.py",
        "import kit, torch\ntorch.optim.SGD([torch.ones(1)])\nprint(torch._dynamo.config.disable)",
    )
    assert both("job.preload=[kit]", "--", "t.py", ranks=2)[0].log() == "True\n"
