"""metrics.jsonl: at most one record for each step and split, also after a crash."""

import json
import math
import mmap
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from samestep.run.files import writing


class MetricsLog:
    """The writer of metrics.jsonl.

    It continues after `step`, and drops what a lost stretch of the run wrote beyond it.
    That step's own validation stays only if the checkpoint knew of it (`validated`).
    """

    def __init__(self, path: Path, step: int, validated: bool) -> None:
        self._path = path
        with writing(path):
            self._file = path.open("a+b", buffering=0)
            self._file.truncate(_end_of(self._file, (step, validated)))

    def write(self, record: Mapping[str, Any]) -> None:
        plain = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in record.items()
        }
        with writing(self._path):
            self._file.write(json.dumps(plain).encode() + b"\n")

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """The records of a log that may be in the middle of a write. Non-finite metrics are None."""
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(_parse, file))


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line) if line.endswith(b"\n") else None
    except (ValueError, RecursionError):
        return None
    sound = isinstance(record, dict) and isinstance(record.get("step"), int) and "split" in record
    return record if sound else None


def _end_of(file: BinaryIO, last: tuple[int, bool]) -> int:
    """Where the last record to keep ends. Reads backwards, so a long log costs no more."""
    if end := file.seek(0, os.SEEK_END):  # An empty file cannot be mapped.
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as lines:
            while end:
                start = lines.rfind(b"\n", 0, end - 1) + 1
                record = _parse(lines[start:end])
                if record and (record["step"], record["split"] != "train") <= last:
                    break
                end = start
    return end
