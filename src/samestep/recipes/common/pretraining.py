"""Scoring a pre-trained encoder: queries are compared with a gallery of labelled training files."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset

import samestep
from samestep.recipes.common.encoder import EncoderTask
from samestep.recipes.common.results.answers import Rows
from samestep.recipes.common.results.pictures import draw_embedding_maps
from samestep.recipes.common.results.probes import number_labels

log = logging.getLogger(__name__)


class Pretraining(EncoderTask):
    """A task that learns its encoder without labels, and predicts each file's "embedding"."""

    draw_unlabelled = True
    """Whether the map of embeddings also shows the queries without a label."""

    def choose_splits(self, kept: Sequence[Any], anew: Sequence[Any]) -> Sequence[Any]:
        """Scoring needs queries and a gallery, as when labels came only after pre-training."""
        if len(set(kept)) > 1 or len(set(anew)) == 1:
            return kept
        log.warning(
            f"Every {self.noun} here is in the run's {kept[0]} split, so they are divided anew. "
            "Scores on files that the encoder was pre-trained on may be too high."
        )
        return anew

    def write_predictions(self, rows: Rows, samples: Subset, out: Path) -> None:
        """Write the queries' "labels", "paths" and float32 "embeddings", to load without pickle."""
        kept = has_role(rows, "query").nonzero()[:, 0].tolist()
        texts = (key for key in ("label", "path") if key in rows)
        arrays: Any = {f"{key}s": np.array([rows[key][i] for i in kept], str) for key in texts}
        with out.open("wb") as file:  # given a name, NumPy would append ".npz" to it
            np.savez(file, **arrays, embeddings=rows["embedding"][kept].float().numpy())

    def write_pictures(self, rows: Rows, samples: Subset, folder: Path) -> None:
        if "random_embedding" not in rows:
            return
        classes, labels = number_labels(rows["label"])
        shown = has_role(rows, "query") & ((labels >= 0) | self.draw_unlabelled)
        columns = {"Random encoder": "random_embedding", "Pre-trained": "embedding"}
        maps = {title: rows[column][shown] for title, column in columns.items()}
        draw_embedding_maps(folder / "embeddings.png", maps, labels[shown], classes)

    def inference_network(self) -> samestep.InferenceNetwork:
        return self.network(nn.Identity(), "embedding")


class QueriesAndGallery:
    """A dataset of the files to score, then the labelled training files to compare them with.

    Each sample's "role" is "query" or "gallery". Queries without any label get no gallery.
    """

    def __init__(self, queries: Any, training: Any) -> None:
        self.queries, self._training = queries, training
        has_gallery = training is not None and len(queries.labelled()) > 0
        self._labelled = training.labelled() if has_gallery else np.arange(0)
        self.gallery = range(len(queries), len(queries) + len(self._labelled))
        self.scored_on = f"{len(queries):,} files"

    def __len__(self) -> int:
        return self.gallery.stop

    def __getitem__(self, index: int) -> dict[str, Any]:
        files, place = self.locate(index)
        return files[place] | {"role": "query" if index < len(self.queries) else "gallery"}

    def source(self, index: int) -> str:
        files, place = self.locate(index)
        return files.source(place)

    def locate(self, index: int) -> tuple[Any, int]:
        """The dataset that holds a sample's file, and its index there."""
        if index < len(self.queries):
            return self.queries, index
        return self._training, int(self._labelled[index - len(self.queries)])


class RandomEncoder:
    """The baseline to beat: an encoder with random weights, which depend on the seed alone.

    It is not a module, so it stays out of a task's parameters and checkpoints. It is built on
    first use, and embeds each sample once however often the run is evaluated.
    """

    def __init__(self, seed: int, build: Callable[[Any], nn.Module], settings: Any) -> None:
        self._seed, self._build, self._settings = seed, build, settings
        self._known: dict[str, Tensor] = {}

    @cached_property
    def _encoder(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed)
            return self._build(self._settings).eval().requires_grad_(False)

    def embed(self, batch: Any, task: EncoderTask) -> Tensor:
        """`task.embed` with this encoder, on the CPU. A sample is known by its "path"."""
        if any(path not in self._known for path in batch["path"]):
            rows = task.embed(batch, self._encoder.to(task.step.device)).float().cpu()
            self._known.update(zip(batch["path"], rows, strict=True))
        return torch.stack([self._known[path] for path in batch["path"]])


def has_role(rows: Rows, role: str) -> Tensor:
    """Which rows have this role. Those of a dataset without roles are all queries."""
    return torch.tensor([own == role for own in rows.get("role", ["query"] * len(rows["path"]))])


def retrieval_inputs(rows: Rows) -> dict[str, tuple[Tensor, Tensor, Tensor, Tensor]]:
    """The labelled queries' embeddings and labels, then the gallery's. Empty without either.

    The keys are the prefixes of the metrics: "" for the encoder, and "random_" for the baseline.
    """
    _, labels = number_labels(rows["label"])
    queries, gallery = has_role(rows, "query") & (labels >= 0), has_role(rows, "gallery")
    if not (queries.any() and gallery.any()):
        return {}
    both = {"": rows["embedding"], "random_": rows["random_embedding"]}
    return {p: (e[queries], labels[queries], e[gallery], labels[gallery]) for p, e in both.items()}
