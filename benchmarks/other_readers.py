"""Our reading beside that of other libraries, on one thread. Each function gives CPU seconds."""

import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from benchmarks import internals
from samestep.data import Collection, find_files

_SIZE = (194, 146)
_VIDEOS, _ROWS, _BATCH = 8, 20_000, 256


def _torchcodec(path: Path, indices: np.ndarray) -> Any:
    decoders, transforms = (import_module(f"torchcodec.{x}") for x in ("decoders", "transforms"))
    options = {"seek_mode": "approximate", "transforms": [transforms.Resize(_SIZE[::-1])]}
    decoder = decoders.VideoDecoder(path, num_ffmpeg_threads=1, **options)
    return decoder.get_frames_at(indices.tolist()).data


def _decord(path: Path, indices: np.ndarray) -> Any:
    size = {"width": _SIZE[0], "height": _SIZE[1]}
    reader = import_module("decord").VideoReader(str(path), num_threads=1, **size)
    return reader.get_batch(indices.tolist()).asnumpy()


DECODERS = {"torchcodec": _torchcodec, "decord": _decord}


def time_decoder(_folder: Path, name: str, data: Path, rounds: int) -> list[list[float]]:
    """For the frames of a pre-training sample, scaled: by that library, and by us."""
    catalog = internals.VideoCatalog(Collection(find_files(data, "video")[:_VIDEOS]), None)
    used, paths = internals.speed_clips(16, 2)[0], catalog.collection.files

    def read(ours: bool, seed: int) -> int:
        generator = np.random.RandomState(seed)
        for index, frames in enumerate(catalog.frames):
            starts = generator.randint(internals.last_start(frames, 32, 1) + 1, size=2)
            indices = np.unique([internals.window(frames, 32, 1, at)[used] for at in starts])
            theirs = partial(DECODERS[name], paths[index])
            (catalog.open(index, _SIZE).read if ours else theirs)(indices)
        return len(paths)

    return in_turn([partial(read, False), partial(read, True)], rounds)


def time_table(_folder: Path, rounds: int) -> list[list[float]]:
    """For a row of 32 numbers and a label: by our reader, and by a DataLoader."""
    numbers = np.random.default_rng(0).random((_ROWS, 32), np.float32)
    table = import_module("datasets").Dataset.from_dict({"x": numbers, "y": numbers.argmax(1)})
    table, order = table.with_format("torch"), internals.Order(_ROWS, _BATCH, seed=0)
    reader = internals.TrainingReader(table, default_collate, order, [(0, _BATCH)], 0)

    def ours(epoch: int) -> int:
        steps = range(epoch * order.steps_per_epoch + 1, (epoch + 1) * order.steps_per_epoch + 1)
        return sum(len(reader(step).indices) for step in steps)

    def plain(_epoch: int) -> int:
        return sum(len(batch["y"]) for batch in DataLoader(table, _BATCH, True, drop_last=True))

    return in_turn([ours, plain], rounds)


def in_turn(
    readers: list[Callable[[int], int]],
    rounds: int,
    clock: Callable[[], float] = time.process_time,
    before_each: Callable[[], None] = lambda: None,
) -> list[list[float]]:
    """A reader takes the round's number, and returns how many samples it has read."""
    torch.set_num_threads(1)
    seconds: list[list[float]] = [[] for _ in readers]
    for number in range(rounds + 1):
        for reader, own in zip(readers, seconds, strict=True):
            before_each()
            start = clock()
            samples = reader(number)
            own.append((clock() - start) / samples)
    return [own[1:] for own in seconds]  # The first round warms up.
