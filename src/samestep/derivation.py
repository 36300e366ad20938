"""Keys and shuffles that follow from a seed. Pure arithmetic, without torch."""

from enum import StrEnum

import numpy as np
import xxhash

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
GOLDEN = 0x9E3779B97F4A7C15
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))

_SMALL = 4096  # Up to this length a shuffle is a sort: a Feistel network on few bits is biased.


class Stream(StrEnum):
    """The labels that keep a run's random streams apart. They are part of the run format."""

    BUILD = "build"
    INITIALIZE = "initialize"
    DATASET = "dataset"
    DEMO = "demo"
    ORDER = "order"
    REPLACEMENT = "replacement"
    SAMPLE = "sample"
    DISTANT = "distant"
    COLLATE = "collate"
    AUGMENT = "augment"
    RNG_CALL = "call"
    STEP = "step"
    RANK = "process"
    PASS = "pass"
    PHASE = "phase"
    UPDATE = "update"
    ALL_RANKS = "shared"
    EVALUATION = "evaluation"
    PREDICT = "predict"
    SCORE = "score"
    WRITTEN_SAMPLES = "written samples"
    ITERABLE = "iterable"
    SHARDS = "shards"
    SOURCE = "source"
    TURNS = "turns"
    BATCHES = "batches"
    PACKS = "packs"
    FOLDS = "folds"


def derive(*place: int | str) -> int:
    """A 63-bit key for a place in a run, such as `(seed, Stream.ORDER, epoch)`."""
    return xxhash.xxh3_64_intdigest(" ".join(map(str, place)).encode()) >> 1


def hashed(values: np.ndarray, key: int) -> np.ndarray:
    x = values.astype(np.uint64) * np.uint64(GOLDEN) + np.uint64(key)
    for shift, factor in MIX_ROUNDS:
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x


def shuffle(places: np.ndarray, length: int, key: int) -> np.ndarray:
    """What stands at `places` in one random order of `range(length)`, in constant memory."""
    if length <= _SMALL:
        return np.argsort(hashed(np.arange(length), key), kind="stable")[places]
    half = np.uint64(((length - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = places.astype(np.uint64)
    # A Feistel network permutes a power of four; whatever lands beyond `length` goes round again.
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & mask
        for round_number in range(6):
            left, right = right, left ^ (hashed(right, derive(key, round_number)) & mask)
        values[outside] = (left << half) | right
        outside = values >= length
    return values.astype(np.int64)
