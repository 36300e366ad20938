"""Samples of fixed shape: a query, its clip and any distractors, on the canvas."""

import copy
import json
import random
from typing import Any

import numpy as np

import samestep
from samestep.recipes.grounding.boxes import MATCH, canvas_scale, fits, iou
from samestep.recipes.grounding.clips import Clip
from samestep.recipes.grounding.corpus import Corpus
from samestep.recipes.grounding.loss import positives
from samestep.recipes.grounding.queries import MAX_DISTRACTORS, VERB, Query
from samestep.recipes.grounding.sampling import DistractorSampler
from samestep.recipes.grounding.settings import Config

NO_QUERY = -1
CACHE_BYTES = 128 * 2**20
"""Each process keeps the clips that it reads first, up to this size: all of a small set."""


class QueryDataset:
    """A dataset with one sample for each of `members`, which are indices into the corpus.

    In a `split`, unless the setting is svsq, a sample has four clip slots: its real clips in random
    order, then masked copies of the first. Distractors come from the split unless it names them.
    """

    fingerprint: str | None = None

    def __init__(
        self, corpus: Corpus, members: np.ndarray, config: Config, split: str | None = None
    ) -> None:
        self.corpus, self.members, self.config = corpus, members, config
        self.split, self.training = split, split == "train"
        self.rows = {word: row for row, word in enumerate(config.vocabulary or (), 1)}
        self.unknown = self.rows.get(config.unknown_word or "", 0)
        self.sampler = None
        if split and config.setting != "svsq":
            self.peers = np.flatnonzero(corpus.splits == split)
            self.sampler = DistractorSampler([corpus.query(i) for i in self.peers.tolist()])
        self._cache: dict[str, Clip] = {}

    def __len__(self) -> int:
        return len(self.members)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}}

    def source(self, index: int) -> str:
        return self.corpus.source(self.members[index])

    def for_evaluation(self) -> "QueryDataset":
        """The same samples, with distractors that never change."""
        fixed = copy.copy(self)
        fixed.training = False
        return fixed

    def __getitem__(self, index: int) -> dict[str, Any]:
        own = int(self.members[index])
        query = self.corpus.query(own)
        shown = [(own, query, self._clip(own))]
        labels = self._labels(*shown[0])
        if self.sampler is not None:
            rng = random.Random(random.getrandbits(64) if self.training else query.id)
            shown += self._distractors(own, query, self.sampler, rng)
            rng.shuffle(shown)
        real = np.arange(1 if self.sampler is None else 1 + MAX_DISTRACTORS) < len(shown)
        indices, queries, clips = zip(*shown, *[shown[0]] * (~real).sum(), strict=True)

        def stacked(name: str) -> np.ndarray:
            return np.array([getattr(clip, name) for clip in clips], np.float32)

        scale = np.array([canvas_scale(clip.size) for clip in clips], np.float32)
        frames = self.corpus.shape[0]
        ranks = [_rank(clip.annotated, frames) for clip in clips]
        return {
            **self.encode(query),
            **labels,
            "features": stacked("features"),
            "scene": stacked("scene"),
            "boxes": stacked("boxes") * scale[:, None, None],
            "valid": np.array([clip.valid for clip in clips]) & real[:, None, None],
            "real": real,
            "target": indices.index(own),
            "same_verb": np.array([other.verb == query.verb for other in queries]),
            "annotation_rank": np.where(real[:, None], ranks, frames),
            "grounded": json.dumps([role.role for role in query.roles if role.boxes]),
            "slots": np.where(real, indices, NO_QUERY),
            "scale": scale,
            "times": stacked("times"),
        }

    def encode(self, query: Query) -> dict[str, np.ndarray]:
        """The roles' words, joined and cut to length, and where each role starts and ends."""
        sizes = self.config.network
        spans, is_verb = np.full((sizes.roles, 2), -1), np.zeros(sizes.roles, bool)
        rows: list[int] = []
        for slot, role in enumerate(query.roles[: sizes.roles]):
            spans[slot] = len(rows), len(rows) + len(role.tokens) - 1
            is_verb[slot] = role.role == VERB
            rows += [self.rows.get(word, self.unknown) for word in query.words(role)]
        padding = [len(self.config.vocabulary or ()) + 1] * sizes.words
        words = np.array((rows + padding)[: sizes.words])
        return {"words": words, "spans": spans.clip(max=sizes.words - 1), "is_verb": is_verb}

    def _labels(self, index: int, query: Query, clip: Clip) -> dict[str, np.ndarray]:
        """For each role slot: the proposals to learn, those that score, the frames with boxes."""
        scale = canvas_scale(clip.size)
        proposals = clip.boxes * scale
        positive, overlaps = np.zeros((2, self.config.network.roles, *clip.valid.shape), bool)
        annotated = np.zeros(positive.shape[:2], bool)
        for slot, role in enumerate(query.roles[: len(positive)]):
            if not role.boxes:
                continue
            frames = np.array([annotation.frame for annotation in role.boxes])
            boxes = np.array([annotation.box for annotation in role.boxes])
            if not (inside := fits(boxes, clip.size)).all():
                raise samestep.InputError(
                    f"{self.corpus.source(index)}, field roles[{slot}].boxes[{inside.argmin()}]"
                    f".box: it is outside the frame of {clip.size[0]:g}×{clip.size[1]:g}. Write "
                    "x1, y1, x2, y2 in source pixels."
                )
            boxes = boxes * scale
            positive[slot] = positives(proposals, boxes, frames, self.config.keep_faults)
            matches = iou(proposals[frames], boxes[:, None]) > MATCH
            np.logical_or.at(overlaps[slot], frames, matches)
            annotated[slot, frames] = True
        positive, overlaps = positive & clip.valid, overlaps & clip.valid
        return {"positive": positive, "overlaps": overlaps, "annotated": annotated}

    def _distractors(
        self, own: int, query: Query, sampler: DistractorSampler, rng: random.Random
    ) -> list[tuple[int, Query, Clip]]:
        if query.distractors is None:
            draw = sampler.for_training if self.training else sampler.for_evaluation
            others = self.peers[draw(int(self.peers.searchsorted(own)), rng)].tolist()
        else:
            others = [self.corpus.distractor_indices[name] for name in query.distractors]
        found = []
        for index in others:
            try:
                found.append((index, self.corpus.query(index), self._clip(index)))
            except samestep.InputError:
                # A damaged clip is reported for its own queries. Were it also to spoil all those
                # that draw it, one file would use up any allowance of bad samples.
                if not self.training:
                    raise
        return found

    def _clip(self, index: int) -> Clip:
        key = self.corpus.clip_names[index]
        if (clip := self._cache.get(key)) is None:
            clip = self.corpus.clip(index)
            if len(self._cache) * (clip.features.nbytes + clip.scene.nbytes + 2048) < CACHE_BYTES:
                self._cache[key] = clip
        return clip


def _rank(annotated: np.ndarray | None, frames: int) -> np.ndarray:
    """(F,): where each frame first comes among the annotated ones, or F."""
    rank = np.full(frames, frames)
    if annotated is not None:
        distinct = list(dict.fromkeys(annotated.tolist()))
        rank[distinct] = range(len(distinct))
    return rank
