"""`launch --watch` on real hosts and pods. Slurm has the same in test_slurm.py."""

import pytest
from reruns import check_a_rerun

CLUSTERS = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("hosts", "kube")]


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_a_typo_is_mended_on_the_same_nodes(launch, request, cluster):
    check_a_rerun(launch, request.getfixturevalue(cluster).two)
