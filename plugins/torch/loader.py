"""Runs inside ranks: tells from a stack whether the rank is waiting for a DataLoader."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_FILES = ("/torch/utils/data/dataloader.py", "/stateful_dataloader/stateful_dataloader.py")
_BETWEEN_EPOCHS = ("__iter__", "_shutdown_workers", "__del__")


class Loader:
    """See `Loader` in worker/sampler.py."""

    def __init__(self) -> None:
        self.workers = {"name": "pt_data_worker", "work": "torch/utils/data/_utils/fetch.py"}
        self.is_its_file: dict[str, bool] = {}

    def is_starting(self, frame: FrameType | None) -> bool | None:
        found = None
        while frame is not None:
            code = frame.f_code
            if (is_ours := self.is_its_file.get(code.co_filename)) is None:
                is_ours = self.is_its_file[code.co_filename] = code.co_filename.endswith(_FILES)
            if is_ours:
                found = found or code.co_name in _BETWEEN_EPOCHS
            frame = frame.f_back
        return found
