"""What the watchdogs of NCCL and HCCL print as they abort a rank."""

import re

from launcher.hookspecs import Abort

TIMED_OUT = (
    r"Watchdog caught collective operation timeout|Received a (global )?dump signal|"
    r"ProcessGroup[NH]CCL's watchdog (got stuck for|detected a dump signal)|"
    # nccl2, which is `nccl` from torch 2.15, and torchcomms.
    r"Aborting process (on rank \d+ )?due to timeout|[NX]CCLX? operation timed out|"
    r"Work timed out during finalize"
)
_LAST_WORDS = re.compile(
    r"watchdog thread terminated with exception: (?P<error>.*)|"
    r"(?P<monitor>ProcessGroup[NH]CCL's watchdog (got stuck|detected).*)|"
    r"(?P<nccl2>Aborting process (on rank \d+ )?due to .*)"
)
LAST_ERROR = r"Last error:[ \t]*\n?(?!Exception raised from)"
"""NCCL's own account follows this, if it has one."""
_FROM_A_PEER = r"ncclRemoteError|remote process exit|communicator was aborted|SUSPECT REMOTE ERROR"
HARDWARE = (
    r"\bECC\b|\bUCE\b|uncorrectable|fallen off the bus|GPU is lost|NVLink error|device mem error"
)
"""A "contained" error is not among these: a program's bad access to a peer's memory gives one."""


def read_abort(stderr: str) -> Abort | None:
    found = _LAST_WORDS.search(stderr) or re.search(f"(?P<timeout>({TIMED_OUT}).*)", stderr)
    if not found:
        return None
    message = re.sub(r"^\[Rank \d+\] ", "", next(filter(None, found.groupdict().values()), ""))
    line = stderr[stderr.rfind("\n", 0, found.start()) + 1 : found.end()]
    details = stderr[found.start() :].partition("Exception raised from")[0][:2000]
    blame = "own"
    if re.search(TIMED_OUT, message):
        blame = "timeout"
    elif re.search(_FROM_A_PEER, details):
        blame = "peer"
    group, call = re.search(r"(?:PG GUID |\[name=)(\w+)", line), re.search(r"OpType=(\w+)", line)
    message = message.partition(". This typically")[0].strip()
    if blame == "own" and (reason := re.search(rf"{LAST_ERROR}(\S.*)", details)):
        message += f" ... {reason[1]}"
    return Abort(
        message=message,
        blame=blame,
        is_hardware=blame == "own" and bool(re.search(HARDWARE, details)),
        backend="hccl" if "HCCL" in line else "nccl",
        group=group and group[1],
        call=call and call[1].lower(),
    )
