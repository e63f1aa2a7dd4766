"""NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts."""

import os


def share_one_gpu():
    os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    for name in ("P2P_DISABLE", "SHM_DISABLE", "IB_DISABLE", "MULTI_RANK_GPU_ENABLE"):
        os.environ[f"NCCL_{name}"] = "1"
