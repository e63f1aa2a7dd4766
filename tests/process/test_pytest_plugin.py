import sys
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest

SUITE = """
import os, time, pytest, torch, torch.distributed as dist

distributed = pytest.mark.distributed(processes=2)

@pytest.fixture(scope="module")
def base():
    return int(os.environ["WORLD_SIZE"])  # only a rank has it

@distributed
@pytest.mark.parametrize("n", [1, 5])
def test_sum(rank, base, n):
    total = torch.tensor(rank + n)
    dist.all_reduce(total)
    assert total == 2 * n + 1 and base == 2

def test_plain():
    assert "RANK" not in os.environ

@distributed
def test_one_rank_fails(rank):
    print(f"output of {rank}")
    dist.barrier()  # or rank 0 may be stopped before it has printed
    assert [rank, 2] == [0, 2]
    dist.barrier()

@distributed
def test_one_rank_skips(rank):
    if rank: pytest.skip("not today")
    dist.barrier()

@distributed
@pytest.mark.xfail(strict=True, raises=KeyError)
def test_xfail(rank):
    {0: 0}[rank]

@distributed
@pytest.mark.skip(reason="marked")
def test_marked(): pass

@pytest.mark.distributed(processes=2, timeout=3)
def test_hangs(rank):
    time.sleep(600 * rank)
    dist.barrier()

@pytest.mark.distributed(processes=2, raises="rank 1 died of SIGKILL")
def test_crash_is_expected(rank):
    if rank: os.kill(os.getpid(), 9)
    dist.barrier()

@pytest.mark.distributed(processes=2, raises="never")
def test_expected_failure_is_missing(): pass

@pytest.mark.distributed(recipe="cuda_8gpu", overrides=["job.env.CUDA_VISIBLE_DEVICES="])
def test_gpus(): pass

@distributed
def test_last_is_clean():
    dist.barrier()
"""


def outcomes():
    cases = ElementTree.parse("junit.xml").iter("testcase")
    return {
        case.get("name"): next(
            (c.tag for c in case if c.tag in ("failure", "skipped", "error")), "passed"
        )
        for case in cases
    }


def run_pytest(launch, *words, code, **options):
    return (
        launch.spawn(
            [sys.executable, "-m", "pytest", "-rs", "--junitxml=junit.xml", *words], **options
        )
        .wait(code)
        .out
    )


@pytest.mark.thorough
def test_ranks_share_a_tests_fate(launch):
    launch.write("test_it.py", SUITE)
    out = run_pytest(launch, code=1, env={"TEST_UNDECLARED_OUTPUTS_DIR": "outputs"})
    assert "3 failed, 5 passed, 3 skipped, 1 xfailed" in out, out
    assert [name for name, state in outcomes().items() if state == "failure"] == [
        "test_one_rank_fails",
        "test_hangs",
        "test_expected_failure_is_missing",
    ]
    assert out.count("At index 0 diff: 1 != 0") == 1 and "failed on rank 1 of 2" in out
    assert "\noutput of 1\n" in out and "\noutput of 0\n" not in out
    assert "rank 1 is stuck" in out and "not today" in out and "8 GPUs are needed" in out
    assert any("output of 0" in path.read_text() for path in Path("outputs").rglob("stdout.log"))


@pytest.mark.slow
def test_selection_exitfirst_and_xdist(launch):
    launch.write("test_it.py", SUITE)
    assert "1 failed, 10 deselected" in run_pytest(launch, "-x", "-k", "one_rank", code=1)
    run_pytest(launch, "-n", "2", "-k", "sum or plain or clean", code=0)
    assert list(outcomes().values()) == ["passed"] * 4


@pytest.mark.slow
def test_jax(launch):
    launch.write(
        "test_it.py",
        """
        import jax, pytest
        from jax.experimental import multihost_utils
        @pytest.mark.distributed(processes=2, overrides=["topology.devices_per_process=2"])
        @pytest.mark.parametrize("n", range(2))
        def test_gather(rank, n):
            assert jax.device_count() == 4 and multihost_utils.process_allgather(rank + n).tolist() == [n, n + 1]
        """,
    )
    assert "2 passed" in run_pytest(launch, code=0)


@pytest.mark.slow
def test_the_unittest_base_class_under_both_runners(launch):
    launch.write(
        "test_it.py",
        """
        import os, unittest
        from launcher.testing import DistributedTestCase
        class Case(DistributedTestCase):
            processes, framework = 3, "none"
            @classmethod
            def setUpClass(cls): cls.size = int(os.environ["WORLD_SIZE"])
            def setUp(self): self.double = 2 * self.rank
            def test_passes(self): self.assertEqual((self.size, self.double), (3, 2 * self.rank))
            def test_fails(self): self.assertLess(self.rank, 2)
            def test_skips(self): self.skipTest("why")
            @DistributedTestCase.raises("ZeroDivision")
            def test_raises(self): 1 / self.rank
        """,
    )
    assert "1 failed, 2 passed, 1 skipped" in run_pytest(launch, code=1)
    err = launch.spawn([sys.executable, "-m", "unittest", "test_it"]).wait(1).err
    assert "failures=1, skipped=1" in err and "2 not less than 2" in err
