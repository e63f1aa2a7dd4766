"""What a file's name and bytes prove about it."""

import json
import os
import re
import zipfile

_LOG_NAME = re.compile(
    r"\.(log|out|err|csv|tsv|jsonl|ndjson|wandb|lock)$|tfevents|(^|[/_.-])logs?([_.-][^/]*)?\.txt$"
)
_PICKLE = re.compile(rb"\x80[\x02-\x05](?!\x8a\x0a)")
"""Other than torch's old format, which ends in raw data."""
_SAMPLE = 256
_LARGEST_HEADER = 100 << 20


def has_a_logs_name(name: str) -> bool:
    return _LOG_NAME.search(name) is not None


def end_of(path: str, size: int) -> bytes:
    """The last few of its first `size` bytes. Empty if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return os.pread(file.fileno(), min(size, _SAMPLE), max(0, size - _SAMPLE))
    except OSError:
        return b""


def is_lines_of_text(sample: bytes) -> bool:
    return b"\n" in sample and b"\0" not in sample


def is_whole(path: str) -> bool | None:
    """None unless its format can tell. torch.save and numpy write zip archives, whose index comes
    last. safetensors begins with its length. SQLite survives a crash by itself."""
    try:
        with open(path, "rb") as file:
            head = file.read(16)
            if head.startswith(b"PK\x03\x04"):
                return zipfile.is_zipfile(file)
            if head == b"SQLite format 3\0":
                return True
            length = int.from_bytes(head[:8], "little")
            if path.endswith(".safetensors") and length < _LARGEST_HEADER:
                file.seek(8)
                return _end_of_tensors(file.read(length)) == os.path.getsize(path) - 8 - length
    except OSError:
        pass
    return None


def looks_cut_off(path: str, size: int, earlier_size: int) -> bool:
    """Weaker signs, for a file that was written just as a rank died."""
    is_a_line = earlier_size <= _SAMPLE and end_of(path, size).endswith(b"\n")
    if size < earlier_size * 0.9 and not is_a_line:
        return True
    try:
        with open(path, "rb") as file:
            head = file.read(4)
            if _PICKLE.match(head):
                return not end_of(path, size).endswith(b".")
            if path.endswith(".json") and size < _LARGEST_HEADER:
                json.JSONDecoder().raw_decode((head + file.read()).decode().lstrip())
    except OSError:
        pass
    except (ValueError, RecursionError):
        return True
    return False


def _end_of_tensors(header: bytes) -> int | None:
    try:
        tensors = json.loads(header)
        tensors.pop("__metadata__", None)
        return max((int(each["data_offsets"][1]) for each in tensors.values()), default=0)
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
