"""A run's labelled scans: prepared, divided, and with the answers of the network's rivals."""

import logging
from copy import copy
from functools import cached_property

import numpy as np

import samestep
from samestep.data import fingerprint
from samestep.recipes.common.corrections import mark
from samestep.recipes.common.splits.division import Division
from samestep.recipes.common.splits.record import is_other_data, trained_run
from samestep.recipes.mri import baseline, labels, splits
from samestep.recipes.mri.baseline import Linear, coarse_voxels
from samestep.recipes.mri.cohort import read_cohort
from samestep.recipes.mri.covariates import Covariates
from samestep.recipes.mri.data import Scans
from samestep.recipes.mri.preparation import prepare_scans

log = logging.getLogger(__name__)


class Split(Scans):
    """The scans of one split. For an evaluation, each also has its site and the rivals' answers."""

    def __init__(self, study: "Study", chosen: list[int]) -> None:
        super().__init__(study.cohort.take(chosen), study.volumes.take(chosen), study.config)
        self._study, self._chosen = study, chosen
        people = len(set(self._subjects))
        self.scored_on = f"{people:,} subjects" + f" ({len(self):,} scans)" * (people < len(self))

    def for_evaluation(self) -> "Split":
        study, scans = self._study, copy(self)
        # Numbered over the cohort, so that folds can be pooled.
        subjects = np.unique(list(study.cohort.groups or ()), return_inverse=True)[1]
        columns = study.covariates.columns | {"subject": subjects}
        scans.more = {name: column[self._chosen] for name, column in columns.items()}
        if study.baseline is not None and len(self.volumes.readable):
            scans.more["baseline"] = study.baseline.answer(coarse_voxels(self.volumes), self.config)
        return scans


class Study:
    """All labelled scans of `config.data`, prepared and divided."""

    notes: list[str]
    """What was logged while they were read."""

    def __init__(self, task: samestep.Task) -> None:
        self.config = config = task.config
        self.cohort = read_cohort(config)
        self.fingerprint = splits.cohort_fingerprint(self.cohort)
        self.volumes, self.corrections = prepare_scans(self.cohort.files, config)
        failures = self.volumes.failures
        if len(failures) > config.faults.bad_samples:
            raise samestep.InputError(
                f"{len(failures)} of {len(self.cohort)} scans cannot be read. The first: "
                f"{failures[min(failures)]} To go on without them, "
                f"set faults.bad_samples={len(failures)}."
            )
        digests = [
            "" if index in failures else self.volumes.meta(index)["digest"]
            for index in range(len(self.cohort))
        ]
        cohort, is_other = self.cohort, is_other_data(task, self.fingerprint)
        self.splits = splits.as_given(cohort) if is_other else splits.divide(cohort, config)
        subjects = list(cohort.groups or ())
        self.division = Division(cohort.files, subjects, cohort.labels, self.splits, digests)
        self._run = run = trained_run(task)
        if run:
            self.splits = self.division.kept(run, fingerprint(self.fingerprint, "train"), "people")
        splits.warn_of_copies(cohort, self.splits, digests)

    @cached_property
    def baseline(self) -> Linear | None:
        """The one that the run has saved, for other data too. Else it is fitted, if it can be."""
        if self._run and (self._run / baseline.FILE).exists():
            return Linear.load(self._run)
        training = [index for index in self.volumes.readable if self.splits[index] == "train"]
        if not training or len(self.config.classes) > baseline.MOST_CLASSES:
            return None
        training = training[:: 1 + (len(training) - 1) // baseline.MOST_SCANS]
        targets = labels.encode(self.cohort.take(training), self.config)
        return Linear.fit(coarse_voxels(self.volumes.take(training)), targets, self.config)

    @cached_property
    def covariates(self) -> Covariates:
        try:
            return Covariates(self.cohort, self.splits, self.config)
        except samestep.InputError as error:
            if self.config.trained_on in (None, self.fingerprint):
                raise
            log.warning(f"The covariates are not scored on this data. {error}")
            return Covariates(self.cohort, self.splits, self.config.replace(covariates=None))

    def dataset(self, split: str) -> Scans | None:
        chosen = [index for index, name in enumerate(self.splits) if name in (split, None)]
        if not chosen:
            return None
        scans = Split(self, chosen)
        # A change in any split could move subjects between the splits, so a resume must see it.
        scans.fingerprint = fingerprint(self.fingerprint, split)
        own = set(scans.files.names)
        scans.corrections = {
            what: [name for name in names if name in own]
            for what, names in self.corrections.items()
        }
        mark(scans, scans.corrections)
        return scans
