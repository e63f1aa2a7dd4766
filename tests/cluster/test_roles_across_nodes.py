"""A trainer on one node and its server on another. Slurm has the same in test_slurm.py."""

import pytest
from roles import check_across_nodes

CLUSTERS = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("hosts", "kube")]


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_a_killed_server_is_blamed_and_both_roles_restart(launch, request, cluster):
    launch.write(".launchignore", "run*\n.console*\n")
    check_across_nodes(launch, request.getfixturevalue(cluster).two)
