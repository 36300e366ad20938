"""Finding similar videos by the cosine of their embeddings."""

import logging
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from torch import Tensor

import samestep
from samestep.data import printable
from samestep.recipes.common.results.probes import nearest

log = logging.getLogger(__name__)

RANKS = (1, 5, 10, 20, 50)


def recalls(
    queries: Tensor, query_labels: Tensor, gallery: Tensor, gallery_labels: Tensor
) -> dict[int, float]:
    """For each k, the share of queries that have one of their class among their k nearest."""
    _, found = nearest(queries, gallery, max(RANKS))
    hits = gallery_labels[found] == query_labels[:, None]
    return {k: hits[:, :k].any(1).double().mean().item() for k in RANKS}


def search(
    run: Annotated[Path, typer.Argument(help="A run of the video recipe.")],
    query: Annotated[Path, typer.Argument(help="A video, or a folder of its frames.")],
    folder: Annotated[Path, typer.Argument(help="The videos to search.")],
    top: Annotated[int, typer.Option(min=1, help="How many to list.")] = 10,
) -> None:
    """List the videos in FOLDER that are most like QUERY, each after its cosine similarity."""
    if not hasattr(samestep.config(run), "queue_size"):
        raise samestep.InputError(f"{run} is not a run of `video`. Name a pre-training run.")
    names, wanted = _embed(run, query)
    if len(names) > 1:
        raise samestep.InputError(f"{query} holds {len(names)} videos. Name one as the query.")
    paths, embeddings = _embed(run, folder)
    similarities, found = nearest(wanted, embeddings, top)
    for similarity, index in zip(similarities[0].tolist(), found[0].tolist(), strict=True):
        print(f"{similarity:.4f}\t{printable(paths[index])}")


def _embed(run: Path, videos: Path) -> tuple[list[str], Tensor]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "embeddings.npz")
        try:
            samestep.predict(run, [videos], out=out)
        except samestep.InputError as error:
            if not out.exists():
                raise
            log.warning("%s", error)
        with np.load(out) as written:
            return written["paths"].tolist(), torch.from_numpy(written["embeddings"])
