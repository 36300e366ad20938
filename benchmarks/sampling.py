"""`Shards` beside the webdataset library, and the time that each order takes to reach a step."""

import io
import os
import shutil
import tarfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import internals
from benchmarks.figures import Section, Spread, ratio, three_digits
from benchmarks.other_readers import in_turn
from benchmarks.plan import Plan
from benchmarks.processes import Failed, any_fault, apart
from samestep.data import Shards, by_length, cache_folder, fold, mix, pack

_SHARDS, _BATCH = 32, 32
_SAMPLES = {"1 kB": (1_000, 1_000), "100 kB": (100_000, 100)}  # Bytes, and samples in a shard.
_STEPS = (10, 1_000_000)


def shards(folder: Path, plan: Plan) -> Section:
    """Reading tar shards beside webdataset, and the time for an order to reach a step."""
    results: dict[str, str] = {}
    section = Section(results, [["Microseconds for a sample", "Shards", "webdataset", "Indexing"]])
    for name, (size, count) in _SAMPLES.items():
        _write(data := folder / name, size, plan.sized(count, 2))
        for is_cold in (False, True) if hasattr(os, "posix_fadvise") else (False,):
            what = f"samples of {name}, {'from the disk' if is_cold else 'from memory'}"
            measure = f"Speed of `Shards` against webdataset: {what}"
            try:
                seconds = apart(folder / "reading", _time_reading, data, is_cold, plan.rounds)
            except Failed as failure:
                results[measure] = failure.reason
                section.failed |= any_fault([failure])
                continue
            results[measure] = ratio(seconds[1], seconds[0])
            medians = (three_digits(Spread.of(each).median * 1e6) for each in seconds)
            section.details.append([what, *medians])
            section.samples |= {f"{what}: Shards": seconds[0], f"{what}: webdataset": seconds[1]}
    orders = apart(folder / "orders", _time_orders, folder / "1 kB", plan.rounds)
    for name, (early, late) in orders.items():
        took = f"{three_digits(Spread.of(early).median * 1e3)} ms"
        results[f"Time to step 1,000,000, against step 10 ({took}): `{name}`"] = ratio(late, early)
    return section


def _write(folder: Path, size: int, count: int) -> None:
    """In the format of webdataset's own writer, which is the quickest for it to read."""
    folder.mkdir()
    generator = np.random.default_rng(0)
    for shard in range(_SHARDS):
        with tarfile.open(folder / f"{shard:03}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in range(count):
                for suffix, content in (("bin", generator.bytes(size)), ("cls", b"7")):
                    member = tarfile.TarInfo(f"{shard:03}{number:06}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


def _time_reading(_folder: Path, data: Path, is_cold: bool, rounds: int) -> list[list[float]]:
    """A shuffled epoch through our training reader, one by webdataset, and our first pass."""
    webdataset, dataset = import_module("webdataset"), Shards(data)
    paths, order = sorted(data.iterdir()), _order(dataset)
    reader = internals.TrainingReader(dataset, list, order, [(0, _BATCH)], 0)

    def ours(epoch: int) -> int:
        steps = range(epoch * order.steps_per_epoch + 1, (epoch + 1) * order.steps_per_epoch + 1)
        return sum(len(reader(step).indices) for step in steps)

    def theirs(epoch: int) -> int:
        stream = webdataset.WebDataset(list(map(str, paths)), shardshuffle=_SHARDS, seed=epoch)
        return sum(1 for _ in stream.shuffle(1000))

    def index(epoch: int) -> int:
        os.environ["SAMESTEP_CACHE"] = str(cache_folder().with_name(f"first pass {epoch}"))
        shutil.rmtree(cache_folder(), ignore_errors=True)
        return len(Shards(data))

    if not is_cold:
        return in_turn([ours, theirs, index], rounds)
    return in_turn([ours, theirs, index], rounds, time.perf_counter, partial(_evict, paths))


def _evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _order(dataset: Any, seed: int = 0) -> internals.Order:
    return internals.Order(len(dataset), _BATCH, seed, sampler=internals.sampler_of(dataset))


def _time_orders(_folder: Path, data: Path, rounds: int) -> dict[str, list[list[float]]]:
    web = Shards(data)
    lengths = np.random.default_rng(0).integers(1, 512, len(web))
    datasets = {
        "Shards": web,
        "mix": mix([web, range(10**9)], [3, 1]),
        "by_length": by_length(web, lengths, _BATCH),
        "pack": pack(web, lengths, 512),
        "fold": fold(web, 0, 5)[0],
    }

    def reach(dataset: Any, step: int) -> Callable[[int], int]:
        """With 20 seeds, since one takes too short a time."""
        return lambda _round: len([_order(dataset, seed).indices(step) for seed in range(20)])

    return {
        name: in_turn([reach(dataset, step) for step in _STEPS], rounds)
        for name, dataset in datasets.items()
    }
