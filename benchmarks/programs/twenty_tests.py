"""The same twenty tests, with our marker and with torch.multiprocessing.spawn."""

import pytest
import torch
import torch.distributed as dist


def check(rank: int, number: int) -> None:
    total = torch.tensor(rank + number)
    dist.all_reduce(total)
    assert total == 6 + 4 * number


def spawned(rank: int, number: int, path: str) -> None:
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=4)
    check(rank, number)
    dist.destroy_process_group()


@pytest.mark.distributed(processes=4)
@pytest.mark.parametrize("number", range(20))
def test_ours(rank, number):
    check(rank, number)


@pytest.mark.parametrize("number", range(20))
def test_theirs(number, tmp_path):
    torch.multiprocessing.spawn(spawned, (number, str(tmp_path / "store")), nprocs=4)
