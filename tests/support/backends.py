"""The backend of a test's program, by TEST_BACKEND: `gloo`, `nccl` or `queued`."""

import os


def backend():
    """Prepares it, and returns the name for `init_process_group`."""
    chosen = os.environ.get("TEST_BACKEND", "gloo")
    if chosen == "nccl":
        share_one_gpu()
    if chosen == "queued":
        import queued

        queued.install()
    return "gloo" if chosen == "gloo" else "nccl"


def share_one_gpu():
    """NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts."""
    os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    for name in ("P2P_DISABLE", "SHM_DISABLE", "IB_DISABLE", "MULTI_RANK_GPU_ENABLE"):
        os.environ[f"NCCL_{name}"] = "1"
