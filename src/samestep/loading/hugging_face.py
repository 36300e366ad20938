"""What the engine knows of a Hugging Face `Dataset`, without importing that library."""

import copy
import sys
from typing import Any, NamedTuple

import xxhash

from samestep.data.sampling.views import View, holders_in

_RUNS, _MOST_ROWS, _MOST_BYTES = 64, 2**17, 2**27


class Tables(NamedTuple):
    """What tells whether the Hugging Face datasets inside a dataset are those of a run.

    Their `_fingerprint` alone would refuse a resume for nothing. It digests the functions that
    made the data and all that these refer to, which for a task's method includes `workers`. Where
    that cannot be pickled, it is random.
    """

    fingerprints: str
    rows: str
    """A digest of the stored rows: all of a small table, and evenly spread runs of a large one."""
    is_whole: bool
    """Whether `rows` covers them all."""


def tables_in(dataset: Any, known: Tables | None = None) -> Tables | None:
    """No row is read if the fingerprints are those `known`. A dataset's own `fingerprint` wins."""
    if not (found := _without_fingerprint(dataset)):
        return None
    fingerprints = xxhash.xxh3_64_hexdigest(" ".join(x._fingerprint for x in found).encode())
    if known is not None and known.fingerprints == fingerprints:
        return known
    digest, is_whole = xxhash.xxh3_64(), True
    for table in found:
        if not _is_table(table):
            digest.update(table._fingerprint.encode())
            continue
        stored = copy.copy(table)  # `with_format` would copy all that a transform refers to.
        stored.set_format("arrow")
        row_bytes = 1 + stored[:1].nbytes
        length = max(1, min(_MOST_ROWS, _MOST_BYTES // row_bytes) // len(found) // _RUNS)
        stride = max(length, -(-len(table) // _RUNS))
        is_whole = is_whole and stride == length
        for start in range(0, len(table), stride):
            for batch in stored[start : start + length].combine_chunks().to_batches():
                digest.update(batch.serialize())
    return Tables(fingerprints, digest.hexdigest(), is_whole)


def _without_fingerprint(dataset: Any) -> list[Any]:
    """A view's fingerprint knows only the length of a part that has none."""
    if isinstance(dataset, View):
        return [table for part in dataset.parts for table in _without_fingerprint(part)]
    if getattr(dataset, "fingerprint", None) is not None:
        return []
    return [x for x in holders_in(dataset) if isinstance(getattr(x, "_fingerprint", None), str)]


def transforms_batches(dataset: Any) -> bool:
    """A `with_transform` function gets all the rows that are asked for, and may pad them alike."""
    return _is_table(dataset) and dataset.format["type"] == "custom"


def _is_table(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))
