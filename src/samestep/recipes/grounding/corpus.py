"""Queries together with the clips that they are about: a data folder, or raw videos."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import samestep
from samestep.data import Files, Strings, find_files, fingerprint, prepare
from samestep.recipes.common.media.video import probe
from samestep.recipes.common.splits.division import Division, content_digests
from samestep.recipes.grounding.clips import Clip, clip_names, clip_path, read_clip
from samestep.recipes.grounding.extraction import Extractor, choose_frames
from samestep.recipes.grounding.queries import (
    QUERIES,
    DatasetInfo,
    Query,
    as_query,
    parse_sentence,
    read_info,
    read_queries,
)
from samestep.recipes.grounding.settings import Extraction


class Corpus:
    """Queries and their clips. Queries are kept as text, since each worker would copy objects."""

    shape: tuple[int, int, int, int]
    """(F, P, D, S) of every clip."""

    def __init__(self, queries: Sequence[Query], info: DatasetInfo) -> None:
        self.info = info
        self.packed = Strings(query.to_json() for query in queries)
        self.clip_names = Strings(query.clip for query in queries)
        self.splits = np.array([query.split for query in queries])
        named = {name for query in queries for name in query.distractors or ()}
        self.distractor_indices = {q.id: i for i, q in enumerate(queries) if q.id in named}

    def __len__(self) -> int:
        return len(self.packed)

    def query(self, index: int) -> Query:
        return Query.from_json(self.packed[index])

    def clip(self, index: int) -> Clip:
        """The clip of query `index`."""
        raise NotImplementedError

    def source(self, index: int) -> str:
        raise NotImplementedError


class DataFolder(Corpus):
    """The corpus in a data folder: queries.jsonl and clips/."""

    def __init__(self, data: Path) -> None:
        self.path = data if data.suffix.lower() == ".jsonl" else data / QUERIES
        if not self.path.is_file():
            raise samestep.InputError(
                f"There is no {self.path}. Make the data folder from videos with `samestep "
                "grounding prepare`, or from ActivityNet-SRL with `samestep grounding import`."
            )
        queries, lines = read_queries(self.path)
        super().__init__(queries, read_info(self.path.parent))
        self.lines = np.array(lines)
        self.clip_bytes = np.array([self._bytes_of_clip(i) for i in range(len(queries))])
        self.shape = self._first_shape()
        self._clip_numbers = np.unique([query.clip for query in queries], return_inverse=True)[1]
        self._is_sound = np.zeros(len(queries), bool)

        annotated: dict[str, list[int]] = {query.clip: [] for query in queries}
        for index, query in enumerate(queries):
            annotated[query.clip] += self._annotated_frames(index, query)
        self.annotated = {name: np.array(frames, int) for name, frames in annotated.items()}

    def clip(self, index: int) -> Clip:
        """Its values are checked when this process first reads it."""
        number = self._clip_numbers[index]
        clip = read_clip(self._file(index), self.info.features_root, self._is_sound[number])
        self._is_sound[number] = True
        if clip.shape != self.shape:
            raise samestep.InputError(
                f"{self._file(index)} has (frames, proposals, feature width, scene width) = "
                f"{clip.shape}, but the first clip has {self.shape}. Give all the same shape: pad "
                "with zeros, and valid=False."
            )
        if clip.annotated is None:
            return replace(clip, annotated=self.annotated[self.clip_names[index]])
        return clip

    def source(self, index: int) -> str:
        return f"{self.path}, line {self.lines[index]}"

    def fingerprint(self, indices: np.ndarray) -> str:
        return fingerprint(self.packed.take(indices), self.clip_bytes[indices])

    def division(self) -> Division:
        """Each query's clip and split."""
        clips = Files("", (self._file(index).as_posix() for index in range(len(self))))
        return Division(clips, self.clip_names, None, self.splits.tolist(), content_digests(clips))

    def _file(self, index: int) -> Path:
        return clip_path(self.path.parent, self.clip_names[index])

    def _bytes_of_clip(self, index: int) -> int:
        try:
            return self._file(index).stat().st_size
        except OSError as error:
            raise samestep.InputError(
                f"{self.source(index)}, field clip: {self._file(index)} cannot be opened "
                f"({error.strerror}). Add that file, or remove the query."
            ) from error

    def _first_shape(self) -> tuple[int, int, int, int]:
        """One damaged clip is left for the engine to report. Ten in a row are a wrong format."""
        errors = []
        for index in range(min(len(self), 10)):
            try:
                return read_clip(self._file(index), self.info.features_root).shape
            except samestep.InputError as error:
                errors.append(error)
        raise errors[0]

    def _annotated_frames(self, index: int, query: Query) -> list[int]:
        for i, role in enumerate(query.roles):
            for j, annotation in enumerate(role.boxes):
                if annotation.frame >= self.shape[0]:
                    raise samestep.InputError(
                        f"{self.source(index)}, field roles[{i}].boxes[{j}].frame: found "
                        f"{annotation.frame}, but a clip has {self.shape[0]} frames. Count the "
                        "clip's sampled frames, from 0."
                    )
        return [annotation.frame for role in query.roles for annotation in role.boxes]


class RawVideos(Corpus):
    """A corpus of one sentence for each video. Features are cached for the next sentence."""

    def __init__(
        self, inputs: list[Path], sentence: str, settings: Extraction, device: torch.device
    ) -> None:
        record = parse_sentence(sentence, "sentence") | {"split": "test"}
        self.files = find_files(inputs, kind="video")
        names = [{"id": name, "clip": name} for name in clip_names(self.files.names)]
        super().__init__([as_query(record | n, "sentence") for n in names], DatasetInfo(settings))
        extractor = Extractor(settings, device)

        def extract(path: Path) -> tuple[np.ndarray, dict[str, Any]]:
            video = probe(path)
            clip = extractor(video, choose_frames(0, video.frames, settings.frames))
            rest = {key: getattr(clip, key).tolist() for key in ("boxes", "size", "times")}
            return np.concatenate([clip.features, clip.scene[:, None]], 1), rest

        key = {"version": 1, **settings.model_dump()}
        self.prepared = prepare(self.files, extract, name="grounding", settings=key, workers=1)
        self.shape = self.clip(self.prepared.readable[0]).shape

    def clip(self, index: int) -> Clip:
        vectors = np.array(self.prepared[index])
        rest: Any = {key: np.array(value) for key, value in self.prepared.meta(index).items()}
        valid = np.ones(rest["boxes"].shape[:2], bool)
        features, scene = vectors[:, :-1], vectors[:, -1]
        return Clip(features=features, scene=scene, valid=valid, video=self.source(index), **rest)

    def source(self, index: int) -> str:
        return str(self.files[index])
