"""What happens between two steps when a validation is due: scores, samples and a plateau."""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple

from samestep.engine.evaluation.samples import drop_lost_samples, write_samples
from samestep.engine.evaluation.sets import Evaluations, Evaluators
from samestep.engine.memory import release_graph
from samestep.engine.reporter import MetricsReporter
from samestep.engine.setup import Setup
from samestep.run.folder import RunFolder
from samestep.run.steps import step_path
from samestep.task import implements

log = logging.getLogger(__name__)


class Verdict(NamedTuple):
    interrupted: bool = False
    must_save: bool = False
    """These weights are the best so far, or the learning rate has fallen."""


class Validation:
    """The `evaluate.*` settings at work, and the measurements of `schedule.name=plateau`."""

    def __init__(
        self,
        setup: Setup,
        reporter: MetricsReporter,
        folder: RunFolder,
        interrupted: Callable[[], bool],
    ) -> None:
        self._setup, self._reporter, self._folder = setup, reporter, folder
        self._state, self._progress = setup.state, setup.state.progress
        self._world, self._interrupted = setup.step.world, interrupted
        self._config = config = setup.state.task.config
        self._every = setup.to_steps(config.evaluate.every)
        is_plateau = config.schedule.name == "plateau"
        self._plateau_every = setup.to_steps(config.schedule.every) if is_plateau else None
        self._owes_baseline = config.evaluate.at_start and self._progress.step == 0
        self._writes_samples = implements(setup.state.task, "write_samples")
        self._whole: dict[int, Evaluations] = {}
        if self._world.is_main and self._writes_samples:
            drop_lost_samples(folder.samples, self._progress)

    @property
    def of_this_step(self) -> Evaluations | None:
        """If it was validated on all samples."""
        return self._whole.get(self._progress.step)

    def is_due(self) -> bool:
        return self._owes_scores() or self._owes_plateau()

    def run(self) -> Verdict:
        with self._reporter.timing("evaluate"), self._state.evaluating():
            scored = self._score() if self._owes_scores() else Verdict()
            if scored.interrupted or not self._owes_plateau():
                return scored
            measured = self._measure_plateau()
        return measured._replace(must_save=scored.must_save or measured.must_save)

    def _owes_scores(self) -> bool:
        progress = self._progress
        due = progress.reached(self._every, progress.steps) and progress.validated < progress.step
        return due or self._owes_baseline

    def _owes_plateau(self) -> bool:
        progress = self._progress
        first = max(self._setup.step.schedule.warmup, progress.plateau.measured + 1)
        return progress.reached(self._plateau_every) and first <= progress.step < progress.steps

    def _score(self) -> Verdict:
        evaluators, most = self._setup.evaluators, self._config.evaluate.samples
        if (results := evaluators.run(most, self._interrupted)) is None:
            return Verdict(interrupted=True)
        self._whole = {self._progress.step: results} if evaluators.are_within(most) else {}
        if self._writes_samples:
            self._world.task_on_main(self._write_samples)
        is_baseline, self._owes_baseline = self._owes_baseline, False
        is_best = not is_baseline and self._progress.judge(results.scores, self._setup.criterion)
        if results:
            self._reporter.note_validation(results.scores, is_best)
        return Verdict(must_save=is_best)

    def _write_samples(self) -> None:
        write_samples(self._state.task, out := step_path(self._folder.samples, self._progress.step))
        self._reporter.note_samples(out)

    def _measure_plateau(self) -> Verdict:
        """On all samples and in batches of `batch_size`, so that `evaluate.*` has no say in it."""
        setup, size, results = self._setup, self._config.batch_size, self.of_this_step
        if setup.evaluators.batch_size == size:
            results = results or setup.evaluators.run(None, self._interrupted)
        else:
            sets = {name: each.dataset for name, each in setup.evaluators.items()}
            options = {"batch_size": size, "make_room": partial(release_graph, setup.step)}
            own = Evaluators.of(self._state.task, sets, setup.runtime, self._world, **options)
            with closing(own):
                results = own.run(None, self._interrupted)
        if results is None:
            return Verdict(interrupted=True)
        step, settings = self._progress.step, self._config.schedule
        if falls := self._progress.plateau.judge(step, results.scores, settings):
            rate = setup.step.schedule(step + 1)
            log.info(f"step {step}: {settings.metric} is on a plateau. The rate is now {rate:.3g}.")
        return Verdict(must_save=falls)
