"""Pretrained models by name: image backbones from timm, and those of transformers."""

import difflib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

import samestep
from samestep.recipes.common.errors import as_input_error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """It would list each unused weight. The caller has made sure that it is installed."""
    from transformers import logging

    with ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def create_backbone(name: str, *, extra: str, **options: Any) -> nn.Module:
    """The timm model `name` with random weights and no classifier. Nothing is downloaded.

    `name` is as timm or the Hugging Face Hub spells it: `resnet18`, `timm/resnet18.a1_in1k`.
    `extra` is the samestep extra to suggest if timm is missing. `options` go to timm.
    """
    timm = samestep.require("timm", extra)
    name = name.removeprefix("timm/")
    architecture, _, tag = name.partition(".")
    known = timm.list_pretrained() if tag else timm.list_models()
    if not timm.is_model(architecture) or (tag and name not in known):
        close = difflib.get_close_matches(name, known)
        hint = f"Did you mean {' or '.join(close)}?" if close else "timm.list_models() lists them."
        raise samestep.InputError(f"timm has no model named {name!r}. {hint}")
    return timm.create_model(name, pretrained=False, num_classes=0, **options)


def load_pretrained(
    backbone: nn.Module, name: str, *, otherwise: str, file: Path | None = None, **options: Any
) -> None:
    """Give a model from `create_backbone(name, **options)` its published weights.

    They come from `file`, or else from the Hugging Face cache or Hub. If they cannot be had, the
    `InputError` ends with `otherwise`: a sentence naming the setting that does without them.
    """
    import timm

    name = name.removeprefix("timm/")
    source, fix = "downloaded", "Start once where huggingface.co can be reached."
    if file is not None:
        source, fix = f"read from {file}", f"Give a file that holds timm's weights for {name}."
        options["pretrained_cfg_overlay"] = {"file": str(file)}
    problem = f"The pretrained weights of {name} could not be {source}"
    with as_input_error(problem, f"{fix} {otherwise}"):
        # A second model, since timm adapts old checkpoints and other sizes only as it builds one.
        published = timm.create_model(name, pretrained=True, **options)
    # The classifier was kept until now because timm checks the keys only of a complete model.
    state = published.state_dict()
    backbone.load_state_dict({key: state[key] for key in backbone.state_dict()})
