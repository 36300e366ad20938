"""Files made from `Mri.predict`'s rows: the CSV, the confusion matrix and pictures."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.data import progress, write_csv
from samestep.recipes.common.outputs import output_names, write_labels
from samestep.recipes.common.pictures import draw_confusion_matrix, figure
from samestep.recipes.mri import labels, maps, metrics
from samestep.recipes.mri.scans import stem
from samestep.recipes.mri.settings import Config

Rows = Mapping[str, Tensor]


def subject_rows(rows: Rows, config: Config) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Answers, true labels and subject numbers, with each subject's scans averaged."""
    targets = rows["target"].double()
    truth = labels.decode(targets, config) if config.regression else targets.argmax(1)
    return metrics.by_subject(rows["answer"].numpy(), truth.numpy(), rows["subject"].numpy())


def write_predictions(rows: Rows, samples: Any, out: Path, config: Config) -> None:
    scans = samples.dataset.scans.take(samples.indices)
    paths = [str(path) for path in scans.files]
    more = {"subject": scans.groups, "true_label": scans.labels} if scans.labels else {}
    if "attention" in rows:
        more["attention"] = _write_maps(rows, samples, output_names(scans.files, stem), out, config)
    if config.regression:
        values = (f"{value:.6g}" for value in rows["answer"].tolist())
        write_csv(out, ["path", "label", *more], zip(paths, values, *more.values(), strict=True))
        return
    write_labels(out, paths, rows["answer"], config.classes, more)
    if scans.labels:
        counts = metrics.confusion(*subject_rows(rows, config)[:2]).tolist()
        write_csv(
            out.with_name(f"{out.stem}-confusion.csv"),
            ["true_label", *(f"predicted {name}" for name in config.classes)],
            ([name, *row] for name, row in zip(config.classes, counts, strict=True)),
        )


def draw_agreement(rows: Rows, folder: Path, config: Config) -> None:
    """The confusion matrix, or for a regression the predictions against the labels."""
    answers, truth, _ = subject_rows(rows, config)
    if not config.regression:
        counts = torch.from_numpy(metrics.confusion(answers, truth))
        draw_confusion_matrix(folder / "confusion.png", counts, config.classes)
        return
    with figure(folder / "predicted-against-true.png", 4.2, 4.2) as canvas:
        axes = canvas.subplots()
        axes.axline((truth[0], truth[0]), slope=1, color="grey", linewidth=1)
        axes.scatter(truth, answers, s=16)
        axes.set(xlabel="True", ylabel="Predicted")


def title(name: str, answer: Tensor, config: Config) -> str:
    if config.regression:
        return f"{name}: {answer:.4g}"
    return f"{name}: {config.classes[answer.argmax()]} ({answer.max():.0%})"


def _write_maps(rows: Rows, samples: Any, names: list[str], out: Path, config: Config) -> list[str]:
    """Returns the NIfTI files, relative to the folder of `out`."""
    folder = out.with_name(f"{out.stem}-attention")
    for row, name in enumerate(progress(names, "Writing attention maps")):
        scan, heat = maps.on_scan(samples.dataset, samples.indices[row], rows["attention"][row])
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        maps.write_nifti(folder / f"{name}.nii.gz", scan, heat)
        maps.draw(folder / f"{name}.png", scan, heat, title(name, rows["answer"][row], config))
    return [f"{folder.name}/{name}.nii.gz" for name in names]
