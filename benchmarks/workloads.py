"""Each recipe at its published size, and generated files in the form of its published data."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import samestep
from benchmarks import internals
from benchmarks.jobs import Job, rewritten_layers
from benchmarks.peers.work import Habits
from benchmarks.plan import Plan
from benchmarks.processes import apart
from samestep.recipes import audio, grounding, hand, mri, video

PREPARING = "preparing"
"""The folder of the process that writes and caches the data."""


@dataclass(frozen=True)
class Workload:
    """A recipe as the benchmarks train it."""

    kind: type[samestep.Task]
    write: Callable[[Path, int], None]
    """Fills an empty folder with about so many samples."""
    samples: int
    published: dict[str, Any]
    """One GPU's batch, and the steps that cover as many samples as the published run did."""
    original: Habits
    """Those of the authors' program."""
    toy: dict[str, Any]
    """The least that runs, for the simulated GPU."""
    always: dict[str, Any] | None = None


def _repeat_demo(kind: type[samestep.Task], folder: Path, samples: int) -> None:
    kind.write_demo_data(folder)
    files = sorted(folder.glob("train/*/*"))
    for number, file in enumerate(islice(cycle(files), max(0, samples - len(files)))):
        shutil.copy(file, file.with_stem(f"copy-{number}"))


def _write_freihand(folder: Path, samples: int, side: int = 224) -> None:
    """The demo's hands, with FreiHAND's size of photo and number of vertices."""
    pillow = samestep.require("PIL.Image", "hand")
    internals.write_hands(folder, training=samples, evaluation=1)
    (folder / internals.FACES_FILE).unlink()
    for photo in folder.glob("*/rgb/*.jpg"):
        pillow.open(photo).resize((side, side)).save(photo, quality=92)
    for file in folder.glob("*_K.json"):
        cameras = np.array(json.loads(file.read_text()))
        cameras[:, :2] *= side / internals.SIDE
        file.write_text(json.dumps(cameras.tolist()))
    for file in folder.glob("*_verts.json"):
        meshes = json.loads(file.read_text())
        meshes = [list(islice(cycle(mesh), internals.MANO_VERTICES)) for mesh in meshes]
        file.write_text(json.dumps(meshes))


def _write_activitynet(folder: Path, samples: int) -> None:
    """The demo's clips, with the frames, proposals and widths of ActivityNet-SRL's GT5."""
    internals.write_relations(folder, {"train": samples, "val": 1})
    generator, frames, proposals = np.random.default_rng(0), 10, 5
    for file in sorted(folder.glob("clips/*.npz")):
        clip = internals.read_clip(file)
        rows, columns = np.arange(frames) % clip.shape[0], np.arange(proposals) % clip.shape[1]
        clip = replace(
            clip,
            boxes=clip.boxes[rows][:, columns],
            valid=clip.valid[rows][:, columns],
            features=generator.random((frames, proposals, 2048), np.float32),
            scene=generator.random((frames, 3072), np.float32),
            times=np.arange(frames, dtype=np.float32),
        )
        internals.write_clip(file, vars(clip))


_TOY = {"preset": "demo", "batch_size": 4}
_FP32 = Habits(tuned=False)
_FP16 = replace(_FP32, half=torch.float16)
_SCALED_FP16 = replace(_FP16, loss_scaling=True)

WORKLOADS = {
    "audio": Workload(
        audio.Pretrain,
        partial(_repeat_demo, audio.Pretrain),
        samples=2048,
        # 1,000 epochs, of 100,000 recordings by our choice.
        published={"preset": "original", "batch_size": 256, "steps": 390_000},
        original=_SCALED_FP16,
        toy=_TOY | {"optimizer": {"name": "lars", "lr": 0.2}, "views": "masks"},
    ),
    "mri": Workload(
        mri.Mri,
        internals.write_scans,
        samples=200,
        # 101 epochs, of 10,000 scans by our choice.
        published={"preset": "minit", "batch_size": 24, "steps": 42_000},
        original=_FP16,
        toy=_TOY | {"optimizer": {"sam_rho": 0.05}},
    ),
    "video": Workload(
        video.Pretrain,
        partial(_repeat_demo, video.Pretrain),
        samples=256,
        # Kinetics's frames are decoded at this size.
        published={"batch_size": 64, "steps": 750_000, "decode_size": (194, 146)},
        original=_FP32,
        toy=_TOY,
    ),
    "hand": Workload(
        hand.Hand,
        _write_freihand,
        samples=320,
        published={"batch_size": 32, "steps": 409_600},
        original=_SCALED_FP16,
        toy=_TOY,
        always={"pretrained": False},
    ),
    "grounding": Workload(
        grounding.Grounding,
        _write_activitynet,
        samples=1000,  # Four times what a process keeps in memory.
        published={"steps": 159_520},
        original=_FP32,
        toy=_TOY,
    ),
}


class Prepared(NamedTuple):
    """A recipe whose data is written and cached."""

    job: Job
    """samestep's, from files."""
    batch_size: int
    batches_ahead: int
    """How many batches the data workers load before they are needed."""
    has_rewrites: bool


def prepare(
    folder: Path, recipe: str, settings: dict[str, Any], plan: Plan, seconds: float = 600
) -> Prepared:
    workload, data = WORKLOADS[recipe], plan.data or folder / "data"
    settings = settings | (workload.always or {}) | {"data": data}
    samples = None if plan.data else plan.sized(workload.samples, 16)
    return apart(folder / PREPARING, _prepare, workload, settings, samples, seconds=seconds)


def _prepare(
    _folder: Path, workload: Workload, settings: dict[str, Any], samples: int | None
) -> Prepared:
    if samples is not None:
        settings["data"].mkdir()
        workload.write(settings["data"], samples)
    kind = workload.kind
    task = kind(kind.resolve(samestep.config(kind, **settings), None))
    task.dataset("train")
    ahead, has_rewrites = 2 * internals.count_workers(task), bool(rewritten_layers(task))
    return Prepared(Job(kind, settings), task.config.batch_size, ahead, has_rewrites)
