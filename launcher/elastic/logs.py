"""Which streams go where."""

import enum
import os
import re
import tempfile


class Std(enum.IntFlag):
    NONE = 0
    OUT = 1
    ERR = 2
    ALL = 3

    @classmethod
    def from_str(cls, vm: str) -> "Std | dict[int, Std]":
        """`"3"` for all ranks, or `"0:1,1:2"` rank by rank."""
        if re.fullmatch("[0-3]", vm):
            return cls(int(vm))
        if not re.fullmatch("[0-9]+:[0-3](,[0-9]+:[0-3])*", vm):
            raise ValueError(f"{vm} does not match a value from 0 to 3, or a mapping like 0:1,1:2")
        pairs = (pair.split(":") for pair in vm.split(","))
        return {int(rank): cls(int(value)) for rank, value in pairs}


def to_map(val_or_map: Std | dict[int, Std], local_world_size: int) -> dict[int, Std]:
    if isinstance(val_or_map, dict):
        return {rank: val_or_map.get(rank, Std.NONE) for rank in range(local_world_size)}
    return dict.fromkeys(range(local_world_size), val_or_map)


class DefaultLogsSpecs:
    """Without `log_dir`, a temporary folder is made; with os.devnull, no files are kept."""

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        redirects: Std | dict[int, Std] = Std.NONE,
        tee: Std | dict[int, Std] = Std.NONE,
        local_ranks_filter: set[int] | None = None,
    ) -> None:
        self.root_log_dir = os.fspath(log_dir or tempfile.mkdtemp(prefix="torchelastic_"))
        self.redirects, self.tee, self.local_ranks_filter = redirects, tee, local_ranks_filter
        if self.root_log_dir != os.devnull:
            if os.path.isfile(self.root_log_dir):
                raise NotADirectoryError(f"log_dir: {log_dir} is a file")
            os.makedirs(self.root_log_dir, exist_ok=True)
