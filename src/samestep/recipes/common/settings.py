"""Settings that several recipes have, and fitting them to the data."""

import logging
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

import samestep
from samestep.data import Collection, read_collection

log = logging.getLogger(__name__)

Fraction = Annotated[float, Field(ge=0, le=1)]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]


class CollectionConfig(samestep.Config):
    data: Path
    """A folder (flat, by class, or with train/, val/ and test/) or a label table."""
    label: str | None = None
    """The table's column of labels. null finds it by its usual names."""
    path_column: str | None = None
    """The table's column of files. null finds it by its usual names."""
    group_column: str | None = None
    """The table's column of groups, such as people, that a held-out split never divides."""
    tables: bool = True
    """Use the label tables and split lists inside a folder. false reads its subfolders alone."""

    def read_files(self, kind: str | tuple[str, ...], **options: Any) -> Collection:
        """`read_collection` of `data`, with the columns that these settings name."""
        options |= {"path": self.path_column, "label": self.label, "group": self.group_column}
        return read_collection(self.data, kind, tables=self.tables, **options)


def fit_batch(config: Any, count: int, noun: str, *, multiple: int = 1, minimum: int = 1) -> Any:
    """`config` with a batch that `count` training samples can fill.

    A lowered batch is a multiple of `multiple`. A batch of fewer than `minimum` is refused.
    """
    minimum = max(minimum, multiple)
    if count < minimum:
        raise samestep.InputError(
            f"{config.data} has {count} readable training {noun}(s), and these settings need at "
            f"least {minimum}. Add {noun}s."
        )
    if config.batch_size < minimum:
        raise samestep.InputError(
            f"batch_size={config.batch_size} is too small: give {minimum} or more."
        )
    if config.batch_size <= count:
        return config
    batch_size = count - count % multiple
    log.info("Lowering batch_size to %d, for %d training %ss.", batch_size, count, noun)
    return config.replace(batch_size=batch_size)
