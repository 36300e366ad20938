"""The settings of a classifier, and the kind of label that they ask for."""

from typing import Annotated, Any, Self

import pydantic

import samestep
from samestep.data import Collection
from samestep.recipes.common.events.kind import Events
from samestep.recipes.common.labels.kind import Kind
from samestep.recipes.common.labels.one_label import OneLabel
from samestep.recipes.common.labels.quantity import Quantity
from samestep.recipes.common.labels.several_labels import SeveralLabels
from samestep.recipes.common.names import Names
from samestep.recipes.common.splits.folds import Folds


class ClassifierConfig(samestep.Group):
    frozen: bool = False
    """Train the head alone. The encoder stays as it is, BatchNorm statistics too."""
    multilabel: bool = False
    """A file may have several labels, or none: in one cell, in several rows or in a column each."""
    regression: bool = False
    """Learn a quantity instead of classes."""
    events: bool | None = None
    """Each row of the table is an event, from start to end. null does so unless the files are
    already cut to those times."""
    timeline: Annotated[bool, samestep.Free] = False
    """Predict events with their times, instead of each file's labels."""
    threshold: Annotated[float, pydantic.Field(gt=0, lt=1), samestep.Free] = 0.5
    """The probability from which an event, or one of several labels, counts as present."""
    folds: Folds = 5
    """How many folds cross-validation has, unless the table has a fold column. The name of a
    column, such as speaker, leaves out each of its values in turn."""
    fold: pydantic.NonNegativeInt | None = None
    """Test on this fold, from 0. cross-validate sets it."""
    check_labels: bool = True
    """Refuse classes that look like quantities, lists or captions."""
    trained_on: str | None = None
    """Set from the data: a fingerprint of the files that the run was started with."""
    classes: Names = ()
    """Set from the data. For import: their names in order, or a file or folder of them. Where each
    class has a column: the columns to read."""
    label_mean: float = 0.0
    """Set from the data, for regression."""
    label_deviation: pydantic.PositiveFloat = 1.0
    """Set from the data, for regression."""
    keep_head: bool | None = None
    """Take the head of init_from too. null does so from a run with the same classes."""

    @pydantic.field_validator("classes", mode="wrap")
    @classmethod
    def _keep_the_only_class(cls, value: Any, read: Any, info: pydantic.ValidationInfo) -> Any:
        """Data of events or several labels may have one class, which is no path and no list."""
        earlier = info.data.get
        is_from_data = earlier("trained_on") and (earlier("events") or earlier("multilabel"))
        is_one = isinstance(value, list | tuple) and len(value) == 1
        return (str(value[0]),) if is_from_data and is_one else read(value)

    @pydantic.model_validator(mode="after")
    def _asks_one_thing(self) -> Self:
        if self.regression and (self.multilabel or self.events or self.timeline):
            raise ValueError(
                "regression learns one number for each file, so leave out multilabel, events and "
                "timeline"
            )
        return self

    def read_files(self, kind: Any, **options: Any) -> Collection:
        if self.multilabel or self.events:
            options |= {"keep_repeats": True, "keep_unlabelled": True}
        return super().read_files(kind, **options)  # type: ignore[misc]


def kind_of(config: Any) -> Kind:
    if config.events:
        return Events(config)
    kind = SeveralLabels if config.multilabel else Quantity if config.regression else OneLabel
    return kind(config)
