"""The recipe's settings. The defaults are the paper's."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt

import samestep
from samestep.recipes.common.names import Names
from samestep.recipes.common.settings import Fraction, FractionBelowOne

Setting = Literal["svsq", "sep", "temp", "spat"]
Fault = Literal["any_frame", "no_verb_loss", "frame_as_clip", "empty_roles", "padding"]


class Attention(samestep.Group):
    """One of the two transformers."""

    layers: NonNegativeInt | None = None
    """0 leaves this transformer out. null is 1 if the model has it."""
    heads: PositiveInt = 3
    """Attention heads in each layer."""
    positions: bool | None = None
    """Bias attention by the boxes' relative positions. null does so in vognet."""


class Shape(NamedTuple):
    """An `Attention`, with what the model decides filled in."""

    layers: int
    heads: int
    positions: bool


class Network(samestep.Group):
    """The network's sizes and dropout."""

    embedding: PositiveInt = 512
    """The width of a word's vector."""
    lstm: PositiveInt = 1024
    """The width of each direction of the two LSTM layers."""
    encoder: PositiveInt = 256
    """The width to which a proposal, a scene and a role are each encoded."""
    head: PositiveInt = 256
    """The hidden width of the layers that give the logits."""
    roles: PositiveInt = 5
    """Role slots. Later roles of a sentence get no box, and count as wrong."""
    words: PositiveInt = 20
    """The most words that are read, over all roles of a sentence."""
    dropout: FractionBelowOne = 0.2
    """In the transformer layers."""
    language_dropout: FractionBelowOne = 0.1
    """Before, between and after the LSTM layers."""
    objects: Attention = Attention()
    """Among the proposals of all frames, in vidgrnd and vognet."""
    multimodal: Attention = Attention()
    """Among the roles and proposals of each frame, in vognet."""


class Extraction(samestep.Group):
    """The settings with which raw videos become clips."""

    detector: str = "facebook/detr-resnet-50"
    """The DETR model that proposes boxes: a Hugging Face name or a folder."""
    backbone: str = "timm/resnet50.a1_in1k"
    """The convolutional timm model that describes them."""
    frames: Annotated[int, Field(ge=1, le=1000)] = 10
    """Frames taken from each clip."""
    proposals: Annotated[int, Field(ge=1, le=1000)] = 10
    """Boxes kept on each frame."""
    image_size: Annotated[int, Field(ge=64, le=2048)] = 480
    """The shorter side, in pixels, at which both models see a frame."""


class Config(samestep.Config):
    """The settings of `grounding`."""

    data: Path
    """A folder with queries.jsonl and clips/, as `samestep grounding prepare` writes it."""
    model: Literal["imggrnd", "vidgrnd", "vognet"] = "vognet"
    """imggrnd scores each box alone, vidgrnd lets boxes see each other, and vognet adds their
    relative positions and lets the roles see each other."""
    setting: Setting = "spat"
    """svsq shows the target clip alone. The others add three distractor clips: sep one by one,
    temp joined in time, spat side by side."""
    network: Network = Network()
    keep_faults: tuple[Fault, ...] = ()
    """Faults of the original program to reproduce. preset=original keeps all five."""
    threshold: Annotated[Fraction | None, samestep.Free] = None
    """The score above which a box is claimed. null is 0 in svsq and sep; in temp and spat it is
    0.2 for a model trained on up to five proposals a frame, and 0.1 for more."""
    sentence: Annotated[str | None, samestep.Free] = None
    """For predict on videos: what to find, as "[ARG0: a man] [V: rides] [ARG1: a bike]"."""
    clip_shape: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] | None = None
    """Set from the data: frames, proposals, feature width and scene width."""
    extraction: Extraction | None = None
    """Set from the data: how `prepare` made the clips, so that predict can do the same."""
    vocabulary: Names | None = None
    """The known words, or a file of them such as dic_anet.json. null takes them from the data."""
    unknown_word: str | None = None
    """The known word that stands for all others, as UNK does in the original. null gives them a
    vector of their own."""

    batch_size = 4
    epochs = 10
    optimizer = {"name": "adam", "lr": 1e-4, "betas": (0.9, 0.99)}  # type: ignore[assignment]
    schedule = {"name": "constant"}  # type: ignore[assignment]
    evaluate = {"every": "1ep", "best": "max:accuracy"}  # type: ignore[assignment]
    faults = {"bad_samples": 10}  # type: ignore[assignment]

    def transformer(self, name: str) -> Shape:
        """name: "objects" or "multimodal"."""
        given, is_vognet = getattr(self.network, name), self.model == "vognet"
        usual = is_vognet or (self.model, name) == ("vidgrnd", "objects")
        positions = is_vognet if given.positions is None else given.positions
        return Shape(int(usual) if given.layers is None else given.layers, given.heads, positions)

    @property
    def joins_clips(self) -> bool:
        """Whether the model sees a query's clips as one video."""
        return self.setting in ("temp", "spat")

    @property
    def learns_empty_roles(self) -> bool:
        """Whether the proposals of a role without boxes count as negatives."""
        return "empty_roles" in self.keep_faults and not self.joins_clips
