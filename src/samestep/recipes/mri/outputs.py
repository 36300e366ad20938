"""Files made from `Mri.predict`'s rows: the CSV, the confusion matrix, attention maps, pictures."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

import samestep
from samestep.data import progress, write_csv
from samestep.recipes.common.labels.quantity import Quantity
from samestep.recipes.common.results.answers import Answers, Rows
from samestep.recipes.common.results.metrics import confusion_rows
from samestep.recipes.common.results.outputs import output_names, table_columns, write_labels
from samestep.recipes.common.results.pictures import figure
from samestep.recipes.mri import metrics
from samestep.recipes.mri.scans import Scan, finite, stem
from samestep.recipes.mri.settings import Config

_VIEWS = (("Sagittal", "P", "A"), ("Coronal", "L", "R"), ("Axial", "L", "R"))
_PLACEMENT = (
    *("pixdim", "qform_code", "quatern_b", "quatern_c", "quatern_d"),
    *("qoffset_x", "qoffset_y", "qoffset_z", "sform_code", "srow_x", "srow_y", "srow_z"),
)


def answers_of(rows: Rows, config: Config) -> Answers:
    """With each subject's scans averaged. "row" is that of its first scan."""
    targets, subjects = rows["target"], rows["subject"].numpy()
    truth = Quantity(config).decode(targets.double()) if config.regression else targets.argmax(1)
    kept, average = metrics.by_subject(truth.numpy(), subjects)
    answers = {"row": kept, "truth": truth.numpy()[kept], "subject": subjects[kept]}
    for name, column in rows.items():
        if name in ("answer", *metrics.RIVALS):
            answers[name] = average(column.numpy())
        elif isinstance(column, list):
            answers[name] = np.array(column)[kept]
    return answers | _judged(answers["answer"], answers["truth"])


def _judged(said: np.ndarray, truth: np.ndarray) -> Answers:
    """What the `Kind` draws, and finds the worst mistakes by."""
    if said.ndim == 1:
        return {"predicted": said, "loss": (said - truth) ** 2}
    own = said[np.arange(len(truth)), truth].clip(min=np.finfo(float).tiny)
    return {"predicted": said.argmax(1), "probability": said.max(1), "loss": -np.log(own)}


def write_predictions(rows: Rows, samples: Any, out: Path, config: Config) -> None:
    scans = samples.dataset.scans.take(samples.indices)
    paths = [str(path) for path in scans.files]
    more: dict[str, Any] = (
        {"subject": scans.groups, "true_label": scans.labels} if scans.labels else {}
    )
    if "attention" in rows:
        more["attention"] = _write_maps(rows, samples, output_names(scans.files, stem), out, config)
    if "baseline" in rows:
        linear = rows["baseline"].numpy()
        more["baseline"] = (
            linear if config.regression else np.take(config.classes, linear.argmax(1))
        )
    more |= table_columns(scans, has_subjects=True)
    if config.regression:
        values = (f"{value:.6g}" for value in rows["answer"].tolist())
        write_csv(out, ["path", "label", *more], zip(paths, values, *more.values(), strict=True))
        return
    write_labels(out, paths, rows["answer"], config.classes, more)
    if scans.labels:
        answers = answers_of(rows, config)
        counts = confusion_rows(answers["predicted"], answers["truth"], len(config.classes))
        write_csv(
            out.with_name(f"{out.stem}-confusion.csv"),
            ["true_label", *(f"predicted {name}" for name in config.classes)],
            ([name, *row.tolist()] for name, row in zip(config.classes, counts, strict=True)),
        )


def draw_middles(out: Path, volume: np.ndarray) -> None:
    """Sagittal, coronal and axial, side by side."""
    strip = np.hstack([np.rot90(volume.take(len(volume) // 2, axis)) for axis in range(3)])
    samestep.require("matplotlib.image", "mri").imsave(out, strip, cmap="gray")


def draw_slices(out: Path, scan: Scan, attention: np.ndarray, title: str) -> None:
    """Three slices through the strongest attention."""
    orientations = samestep.require("nibabel.orientations", "mri")
    to_ras = orientations.io_orientation(scan.to_world)
    voxels = finite(scan.voxels)
    voxels, attention = (orientations.apply_orientation(v, to_ras) for v in (voxels, attention))
    spacing = np.linalg.norm(scan.to_world[:3, :3], axis=0)[np.argsort(to_ras[:, 0])]
    peak = np.unravel_index(attention.argmax(), attention.shape)
    black, white = np.percentile(voxels, [0.5, 99.9])
    with figure(out, 9, 3.6) as canvas:
        canvas.suptitle(title)
        for axis, axes in enumerate(canvas.subplots(1, 3)):
            across, up = np.delete(spacing, axis)
            layout: dict[str, Any] = {"origin": "lower", "aspect": up / across}
            grey, heat = (v.take(peak[axis], axis).T for v in (voxels, attention))
            axes.imshow(grey, cmap="gray", vmin=black, vmax=white, **layout)
            opacity = 0.6 * heat.clip(0, 1)
            axes.imshow(heat, cmap="autumn_r", vmin=0, vmax=1, alpha=opacity, **layout)
            name, left, right = _VIEWS[axis]
            axes.set(xticks=[], yticks=[], xlabel=f"{left}  ←  {name}  →  {right}")


def title(name: str, answer: Tensor, config: Config) -> str:
    if config.regression:
        return f"{name}: {answer:.4g}"
    return f"{name}: {config.classes[answer.argmax()]} ({answer.max():.0%})"


def _write_maps(rows: Rows, samples: Any, names: list[str], out: Path, config: Config) -> list[str]:
    """Returns the NIfTI files, relative to the folder of `out`."""
    folder = out.with_name(f"{out.stem}-attention")
    for row, name in enumerate(progress(names, "Writing attention maps")):
        scan, heat = samples.dataset.attention_on(samples.indices[row], rows["attention"][row])
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _placed_like(scan, heat).to_filename(folder / f"{name}.nii.gz")
        draw_slices(folder / f"{name}.png", scan, heat, title(name, rows["answer"][row], config))
    return [f"{folder.name}/{name}.nii.gz" for name in names]


def _placed_like(scan: Scan, values: np.ndarray) -> Any:
    """A NIfTI image with both of the scan's forms and their codes: viewers prefer either."""
    nibabel = samestep.require("nibabel", "mri")
    image = nibabel.Nifti1Image(values, None if scan.nifti_header else scan.to_world)
    for name in _PLACEMENT if scan.nifti_header else ():
        image.header[name] = scan.nifti_header[name]
    image.header.set_xyzt_units(scan.unit)
    return image
