"""Datasets that are made of other datasets, and how to look through them."""

import copy
import inspect
import logging
import sys
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from samestep.data.sampling.samplers import Epochs, OwnOrder, Sampler
from samestep.data.strings import fingerprint
from samestep.errors import InputError

log = logging.getLogger(__name__)

_FEW = 8  # Items of a list that are looked at. It may hold millions of samples.


class View(ABC):
    """A dataset whose samples are those of its `parts`. It passes their optional members on."""

    is_packed = False
    """Whether an item is a list of samples."""

    def __init__(self, parts: list[Any], index_at: Sampler | None, *settings: Any) -> None:
        """`settings` are all that decides the items and their order, beside the parts."""
        self.parts, self.index_at, self._settings = parts, index_at, settings

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def members(self, index: int) -> list[tuple[Any, int]]:
        """Each sample of an item, as a part and an index there."""

    def __getitem__(self, index: int) -> Any:
        samples = [part[place] for part, place in self.members(range(len(self))[index])]
        return samples if self.is_packed else samples[0]

    @property
    def fingerprint(self) -> str:
        return fingerprint(*self._settings, *map(identity_of, self.parts))

    @property
    def if_slow(self) -> str | None:
        return next(filter(None, (getattr(part, "if_slow", None) for part in self.parts)), None)

    def source(self, index: int) -> str | None:
        return ", ".join(filter(None, (source_of(*one) for one in self.members(index)))) or None

    def for_evaluation(self) -> "View":
        view = copy.copy(self)
        view.parts = list(map(unaugmented, self.parts))
        for part, plain in zip(self.parts, view.parts, strict=True):
            if len(plain) != len(part):
                raise InputError(
                    f"{type(part).__name__} has {len(part)} samples, but its for_evaluation() has "
                    f"{len(plain)}. Return the same samples, without augmentation."
                )
        return view


def _is_torchs(dataset: Any, name: str) -> bool:
    """Not a subclass, which may change the samples."""
    return type(dataset) is getattr(sys.modules.get("torch.utils.data"), name, None)


def parts_of(dataset: Any) -> list[Any]:
    """Of a `View`, a Subset or a ConcatDataset. Other datasets have none."""
    if isinstance(dataset, View):
        return dataset.parts
    if _is_torchs(dataset, "Subset"):
        return [dataset.dataset]
    return dataset.datasets if _is_torchs(dataset, "ConcatDataset") else []


def holders_in(dataset: Any) -> list[Any]:
    """The innermost datasets."""
    return [holder for part in parts_of(dataset) for holder in holders_in(part)] or [dataset]


def holder_of(dataset: Any, index: int) -> tuple[Any, int]:
    """The one of those that has this item, and its index there. Packs hold their own items."""
    if isinstance(dataset, View) and not dataset.is_packed:
        return holder_of(*dataset.members(index % len(dataset))[0])
    if _is_torchs(dataset, "Subset"):
        return holder_of(dataset.dataset, int(dataset.indices[index]))
    if _is_torchs(dataset, "ConcatDataset"):
        part = bisect_right(dataset.cumulative_sizes, index := index % len(dataset))
        before = dataset.cumulative_sizes[part - 1] if part else 0
        return holder_of(dataset.datasets[part], index - before)
    return dataset, index


def holders_of(dataset: Any, index: int) -> list[Any]:
    """The innermost dataset of each sample in an item."""
    holder, place = holder_of(dataset, index)
    if not isinstance(holder, View):
        return [holder]
    return [inner for member in holder.members(place) for inner in holders_of(*member)]


def has_packs(dataset: Any) -> bool:
    is_packed = isinstance(dataset, View) and dataset.is_packed
    return is_packed or any(map(has_packs, parts_of(dataset)))


def unaugmented(dataset: Any) -> Any:
    return dataset.for_evaluation() if hasattr(dataset, "for_evaluation") else dataset


def identity_of(dataset: Any) -> tuple[int, str | None]:
    """What a resume compares: the length, and the fingerprint where there is one."""
    return len(dataset), fingerprint_of(dataset)


def fingerprint_of(dataset: Any) -> str | None:
    found = getattr(dataset, "fingerprint", None)
    return None if found is None else str(found() if callable(found) else found)


def source_of(dataset: Any, index: int) -> str | None:
    """The name of a sample's file, where the dataset tells."""
    source: Callable[[int], Any] | None = getattr(dataset, "source", None)
    if callable(source):
        return None if (found := source(index)) is None else str(found)
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # a Subset
        return source_of(dataset.dataset, int(dataset.indices[index]))
    for name in ("samples", "paths", "files"):  # torchvision's folders, and the usual names
        entries = getattr(dataset, name, None)
        if isinstance(entries, list | tuple) and len(entries) == len(dataset):
            entry = entries[index]
            entry = entry[0] if isinstance(entry, tuple) and entry else entry
            if isinstance(entry, str) or hasattr(entry, "__fspath__"):
                return str(entry)
    return None


def sampler_of(dataset: Any) -> Sampler | None:
    """The order that a dataset asks for, if any."""
    index_at, kind = getattr(dataset, "index_at", None), type(dataset).__name__
    if isinstance(index_at, Sampler) and index_at.length == len(dataset):
        return index_at
    if callable(index_at):
        if _takes_two(index_at):
            return OwnOrder(index_at, len(dataset), f"{kind}.index_at")
        # Not an error, since a dataset may have a method of that name for another purpose.
        log.warning(f"{kind}.index_at does not take (positions, seed), so it is not the order.")
    elif not isinstance(dataset, View):
        _name_lost_orders(dataset, kind)
    return None


def _name_lost_orders(wrapper: Any, kind: str) -> None:
    parts = parts_of(wrapper)
    lost = list(filter(None, map(sampler_of, parts)))
    if changed := [sampler.name for sampler in lost if not isinstance(sampler, Epochs)]:
        raise InputError(
            f"A {kind} around {changed[0]} would lose its order. Put the {kind} inside, or use "
            "samestep.data.mix to join datasets and samestep.data.fold to divide one."
        )
    if lost:
        log.warning(
            f"A {kind} around Shards is read from all shards at once, which is slow unless they "
            "fit in memory. Give Shards the files to read, or use samestep.data.fold."
        )
    # A user's class may hold a dataset for any purpose, so this too is only a warning.
    held = getattr(wrapper, "__dict__", {}).values()
    if not (parts or hasattr(wrapper, "index_at")) and any(map(_has_order, held)):
        log.warning(
            f"{kind} has no index_at, so the order of the dataset inside it is not used. If their "
            "indices agree, set self.index_at to that dataset's. None asks for a plain shuffle."
        )


def _has_order(value: Any, looks_into_lists: bool = True) -> bool:
    if looks_into_lists and type(value) in (list, tuple):
        return any(_has_order(item, False) for item in value[:_FEW])
    if isinstance(value, View):
        return value.index_at is not None
    return hasattr(type(value), "index_at") or any(_has_order(x, False) for x in parts_of(value))


def _takes_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind("positions", "seed")
    except TypeError:
        return False
    except ValueError:  # Compiled code has no signature.
        pass
    return True
