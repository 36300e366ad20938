"""Find in a video the objects that a sentence names."""

import json
import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

import samestep
from samestep.recipes.common.settings import fit_batch
from samestep.recipes.common.splits.account import noting
from samestep.recipes.common.splits.record import trained_run
from samestep.recipes.common.weights.transfer import inherit, with_new_layers
from samestep.recipes.grounding import official, original, outputs, settings
from samestep.recipes.grounding.activitynet import import_activitynet
from samestep.recipes.grounding.corpus import Corpus, DataFolder, RawVideos
from samestep.recipes.grounding.dataset import QueryDataset
from samestep.recipes.grounding.demo import write_relations
from samestep.recipes.grounding.loss import grounding_loss
from samestep.recipes.grounding.metrics import choose_clip, grounding_scores
from samestep.recipes.grounding.model import ClipScorer, Grounder
from samestep.recipes.grounding.preparation import prepare_videos
from samestep.recipes.grounding.queries import EXAMPLE, QUERIES, Query
from samestep.recipes.grounding.unused import name_unused_in_folder

PICTURES = 4
EMBEDDING = "net.language.embedding.weight"

log = logging.getLogger(__name__)


class Grounding(samestep.Task):
    """The grounding task: a box for each role of a sentence, on a video's frames (VOGNet)."""

    Config = settings.Config
    config: settings.Config

    presets = {
        "original": {"keep_faults": get_args(settings.Fault)},
        "small": {
            "setting": "svsq",
            "network": {"embedding": 64, "lstm": 64, "encoder": 48, "head": 128, "dropout": 0.0},
            "batch_size": 8,
            "steps": 1500,
            "optimizer": {"lr": 1e-3},
            "schedule": {"name": "cosine", "warmup": "5%"},
            "evaluate": {"every": "10%"},
        },
        "demo": {
            "setting": "svsq",
            "network": {
                "embedding": 16,
                "lstm": 16,
                "encoder": 24,
                "head": 64,
                "roles": 3,
                "words": 6,
                "dropout": 0.0,
            },
            "batch_size": 16,
            "steps": 1500,
            "optimizer": {"lr": 2e-3},
            "evaluate": {"every": "10%", "batch_size": 100},
        },
    }
    commands = {"prepare": prepare_videos, "import": import_activitynet}
    write_demo_data = staticmethod(write_relations)
    original_settings = staticmethod(original.settings_of)
    load_original, original_checkpoint = original.load, original.checkpoint_of

    def __init__(self, config: settings.Config) -> None:
        super().__init__(config)
        self.net = Grounder(config)
        self.clip_shape: Any = config.clip_shape
        if config.unknown_word not in (None, *(config.vocabulary or ())):
            raise samestep.InputError(
                f"unknown_word={config.unknown_word} is not in the vocabulary.\nName a word that "
                "is, or give unknown_word=null."
            )

    # Data

    @classmethod
    def resolve(cls, config: settings.Config, source: Any) -> settings.Config:
        config = inherit(config, source, ["model", "network"])
        if source is not None:
            config = config.replace(unknown_word=config.unknown_word or source.unknown_word)
            if "padding" in set(source.keep_faults) - set(config.keep_faults):
                log.info("Keeping init_from's fault `padding`, which scales its position bias.")
                config = config.replace(keep_faults=(*config.keep_faults, "padding"))
        folder = DataFolder(config.data)
        train = _members(folder, "train", config)
        if not len(train):
            raise samestep.InputError(
                f'{folder.path} has no query with "split": "train" and a box. Add some.'
            )
        name_unused_in_folder(folder, train)
        changes: dict[str, Any] = {"clip_shape": folder.shape, "extraction": folder.info.extraction}
        for name, found in changes.items():
            if getattr(config, name) not in (None, found):
                raise samestep.InputError(f"{name} is {found} in {config.data}. Leave it unset.")

        queries = [folder.query(index) for index in train]
        words = config.vocabulary or folder.info.vocabulary
        words = sorted(_words_of(queries)) if words is None else words
        if beyond := sum(any(r.boxes for r in q.roles[config.network.roles :]) for q in queries):
            log.warning("%d queries have boxes in roles past network.roles.", beyond)
        # The words of init_from keep their rows.
        changes["vocabulary"] = tuple(dict.fromkeys([*getattr(source, "vocabulary", ()), *words]))
        val = map(folder.query, _members(folder, "val", config))
        validates = any(role.boxes for query in val for role in query.roles)
        if not validates and config.evaluate.best == "max:accuracy":
            log.warning("No val query has a box, so the last weights will count as the best.")
            changes["evaluate"] = {"best": "last"}
        return fit_batch(config.replace(**changes), len(train), "sentence")

    @cached_property
    def folder(self) -> DataFolder:
        folder = DataFolder(self.config.data)
        self._require_same_features(folder)
        if folder.info.oracle:
            log.warning("These proposals were chosen from the annotations: scores are an oracle's.")
        if run := trained_run(self):  # Preparing more videos moves some between the splits.
            training = folder.fingerprint(np.flatnonzero(folder.splits == "train"))
            folder.splits = np.array(folder.division().kept(run, training, "clips"))
        return folder

    def initialize(self) -> None:
        if self.config.run is not None:
            folder = self.folder
            with noting([]) as notes:
                log.info(f"{folder.path}: the boxes and the splits.")
                name_unused_in_folder(folder, _members(folder, "train", self.config))
            folder.division().save(self.config.run, notes, "queries", groups=folder.clip_names)

    def dataset(self, split: str) -> QueryDataset | None:
        members = _members(self.folder, split, self.config)
        if not len(members):
            return None
        samples = QueryDataset(self.folder, members, self.config, split)
        samples.fingerprint = self.folder.fingerprint(np.flatnonzero(self.folder.splits == split))
        return samples

    def predict_dataset(self, inputs: list[Path]) -> QueryDataset:
        """Each query's own clip alone, whatever the setting."""
        corpus = self._corpus_of(inputs)
        self._require_same_features(corpus)
        samples = QueryDataset(corpus, np.arange(len(corpus)), self.config)
        queries = [corpus.query(index) for index in samples.members]
        if unknown := sorted(_words_of(queries) - samples.rows.keys()):
            log.warning("Words that training never saw: %s", ", ".join(unknown[:20]))
        if any(len(query.roles) > self.config.network.roles for query in queries):
            log.warning("Only the first %d roles get boxes.", self.config.network.roles)
        return samples

    def _corpus_of(self, inputs: list[Path]) -> Corpus:
        config = self.config
        prepared = [p for p in inputs if p.suffix.lower() == ".jsonl" or (p / QUERIES).is_file()]
        if prepared and (len(inputs) > 1 or config.sentence is not None):
            raise samestep.InputError(
                f"{prepared[0]} holds its own queries. Name it alone, and without sentence=."
            )
        if prepared:
            folder = DataFolder(prepared[0])
            if folder.info.oracle:
                raise samestep.InputError(
                    f"The proposals of {prepared[0]} were chosen by looking at the answers, so its "
                    "boxes would be no predictions. Import it again with --proposals p100."
                )
            return folder
        if config.extraction is None:
            raise samestep.InputError(
                "This run's features were not made by `samestep grounding prepare`, so it cannot "
                f"read raw videos. Name a data folder with {QUERIES} and features of the same kind."
            )
        if config.sentence is None:
            raise samestep.InputError(f'Say what to find in the videos: add sentence="{EXAMPLE}".')
        return RawVideos(inputs, config.sentence, config.extraction, self.step.device)

    def _require_same_features(self, corpus: Corpus) -> None:
        ours, theirs = self.config.extraction, corpus.info.extraction
        pairs: list[Any] = [("feature and scene widths", self.clip_shape[2:], corpus.shape[2:])]
        if ours is not None and theirs is not None:
            pairs.append(("features of", ours.backbone, theirs.backbone))
        for what, trained, given in pairs:
            if trained != given:
                raise samestep.InputError(
                    f"The model was made for {what} {trained}, but this data has {given}. "
                    "Prepare it as the training data was."
                )

    # Training

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.net(batch)

    def loss(self, output: Mapping[str, Tensor], batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return grounding_loss(output, batch, self.config)

    def load_weights(self, state: dict[str, Tensor]) -> None:
        """New words keep their initial vectors, and only sep has a verb head."""
        if self.net.verb is None or "net.verb.0.weight" not in state:
            state = with_new_layers(self, state, "net.verb.")
        known, own = state.get(EMBEDDING), self.state_dict()[EMBEDDING]
        if known is not None and known.shape[1:] == own.shape[1:]:
            new = own[len(known) - 1 : -1].to(known)
            state = state | {EMBEDDING: torch.cat([known[:-1], new, known[-1:]])}
        self.load_state_dict(state)

    # Evaluating and predicting

    @property
    def threshold(self) -> float:
        if self.config.threshold is not None:
            return self.config.threshold
        if not self.config.joins_clips:
            return 0.0
        return 0.2 if self.clip_shape[1] <= 5 else 0.1

    def predict(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The best proposal of each role, clip and frame."""
        output = self(batch)
        eligible = batch["real"][:, :, None, None]
        if "padding" not in self.config.keep_faults:
            eligible = batch["valid"]
        logits, best = output["logits"].float().where(eligible[:, None], -torch.inf).max(-1)
        boxes = batch["boxes"] / batch["scale"][:, :, None, None]
        in_target = best.take_along_dim(batch["target"][:, None, None, None], 2)[:, :, 0]
        rows = {
            "score": logits.sigmoid(),
            "box": boxes[:, None].take_along_dim(best[..., None, None], 4)[..., 0, :],
            "overlaps": batch["overlaps"].gather(-1, in_target[..., None])[..., 0],
            "grounded": [json.loads(labels) for labels in batch["grounded"]],
        }
        if "verb_logits" in output:
            verb = output["verb_logits"].float().sigmoid() * batch["real"]
            filled = batch["spans"][..., 0] >= 0
            rows["chosen"] = choose_clip(rows["score"], verb, batch["is_verb"], filled)
        kept = ("annotated", "annotation_rank", "target", "slots", "times", "scale")
        return rows | {key: batch[key] for key in kept}

    def score(self, rows: Mapping[str, Any]) -> dict[str, float]:
        frame_as_clip = "frame_as_clip" in self.config.keep_faults
        return grounding_scores(rows, self.config.setting, self.threshold, frame_as_clip)

    def prediction_name(self, split: str) -> str:
        return f"{split}.jsonl"

    def write_predictions(self, rows: Mapping[str, Any], samples: Subset, out: Path) -> None:
        dataset: Any = samples.dataset
        found = list(outputs.records(rows, dataset.corpus, self.threshold))
        with out.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in found)
        if dataset.split is not None:
            setting = self.config.setting
            official.write_if_official(rows, dataset.corpus, setting, out.with_suffix(".pkl"))
        if isinstance(dataset.corpus, RawVideos):
            folder = out.with_name(f"{out.stem}-frames")
            for record, index in zip(found, dataset.members[samples.indices], strict=True):
                outputs.draw(record, dataset.corpus, index, folder / f"{record['clip']}.png")
            log.info("Drew the boxes in %s.", folder.name)

    def write_pictures(self, rows: Mapping[str, Any], samples: Subset, folder: Path) -> None:
        dataset: Any = samples.dataset
        found = outputs.records(rows, dataset.corpus, self.threshold)
        for number, index in enumerate(dataset.members[samples.indices[:PICTURES]], 1):
            outputs.draw(next(found), dataset.corpus, index, folder / f"boxes-{number}.png")

    def inference_network(self) -> samestep.InferenceNetwork:
        frames, proposals, features, scene = self.clip_shape
        sizes, vocabulary = self.config.network, self.config.vocabulary or ()
        word = self.config.unknown_word
        unknown = vocabulary.index(word) + 1 if word else 0
        inputs = {
            "words": torch.zeros(2, sizes.words, dtype=torch.int64),
            "spans": torch.zeros(2, sizes.roles, 2, dtype=torch.int64),
            "features": torch.ones(2, frames, proposals, features),
            "scene": torch.ones(2, frames, scene),
            "boxes": torch.linspace(0, 400, 8 * frames * proposals).view(2, frames, proposals, 4),
            "valid": torch.ones(2, frames, proposals, dtype=torch.bool),
        }
        preprocessing = (
            "words: the words of the roles in order, each as its place in the vocabulary counted "
            f"from 1, or {unknown} if unknown, padded with {len(vocabulary) + 1}. spans: each "
            "role's first and last position in words, or -1, -1 for an empty slot. features, "
            "scene, valid: as in a clip's .npz. boxes: x1, y1, x2, y2, rescaled to a frame of "
            "720 x 405. scores: (batch, role, frame, proposal), from 0 to 1; take each frame's "
            "highest. "
            f"Features: {self.config.extraction or 'as in the training data'}. "
            f"Vocabulary: {json.dumps(vocabulary)}"
        )
        return samestep.InferenceNetwork(ClipScorer(self.net), inputs, ["scores"], preprocessing)


def _members(folder: DataFolder, split: str, config: settings.Config) -> np.ndarray:
    """A split's queries. Training leaves out those that add nothing to the loss."""
    members = np.flatnonzero(folder.splits == split)
    if split != "train" or config.learns_empty_roles:
        return members
    slots = config.network.roles
    queries = map(folder.query, members.tolist())
    return members[[any(role.boxes for role in query.roles[:slots]) for query in queries]]


def _words_of(queries: list[Query]) -> set[str]:
    return {word for query in queries for role in query.roles for word in query.words(role)}
