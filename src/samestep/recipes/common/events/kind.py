"""Each class is present or absent at each moment. An evaluation's rows are pieces of files."""

from pathlib import Path

import numpy as np

from samestep.data import Collection
from samestep.recipes.common.events import detection
from samestep.recipes.common.events.tables import with_events
from samestep.recipes.common.labels.kind import NONE, Logits
from samestep.recipes.common.labels.several_labels import SeveralLabels
from samestep.recipes.common.results.answers import Answers, Rows
from samestep.recipes.common.results.calibration import draw_calibration
from samestep.recipes.common.results.mistakes import Mistake, worst


class Events(SeveralLabels):
    best = "max:event_f1"

    def read(self, files: Collection) -> Collection:
        return with_events(files, self.config.data)

    def answers(self, rows: Rows, logits: Logits) -> Answers:
        return detection.outcomes(rows) | {"loss": np.array(rows["loss"])}

    def score(self, answers: Answers) -> dict[str, float]:
        loss = np.average(answers["loss"], weights=answers["seconds"])
        return {"loss": loss, **detection.event_scores(answers, self.classes)}

    def draw(self, answers: Answers, folder: Path) -> None:
        draw_calibration(folder / "calibration.png", answers["score"], answers["is_true"])

    def mistakes(self, answers: Answers) -> list[Mistake]:
        """The surest false alarms and the longest misses, in turn."""
        scores, spans = answers["score"], answers["span"]
        alarms = worst(scores, ~answers["is_true"])
        misses = worst(spans[:, 1] - spans[:, 0], np.isnan(scores))
        places = np.full(len(scores), np.nan)
        places[alarms], places[misses] = range(len(alarms)), range(len(misses))
        mistakes = []
        for at in worst(-places):
            name = self.classes[answers["class"][at]]
            true, said, score = (name, NONE, None) if at in misses else (NONE, name, scores[at])
            mistakes.append(Mistake(answers["row"][at], true, said, score, tuple(spans[at])))
        return mistakes
