"""launcher.map on a real Slurm."""

import os

import pytest
from test_slurm import cluster, cluster_dir  # noqa: F401

import launcher

pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.usefixtures("cluster")]


def test_a_map_is_one_array_whose_trials_get_their_own_arguments():
    def trial(x):
        return x * x, os.environ["SLURM_ARRAY_JOB_ID"]

    futures = launcher.map(trial, [2, 3], overrides={"backend": "slurm"})
    squares, arrays = zip(*(future.result().values[0] for future in futures), strict=True)
    assert squares == (4, 9) and len(set(arrays)) == 1
