"""What an export says of itself in its metadata, so that it can be used without its run."""

import json
import os
from pathlib import Path
from typing import Any

import pydantic
from safetensors import safe_open

from samestep.api.targets import name_of
from samestep.configuration.parsing import guess_types
from samestep.configuration.yaml_reader import read_yaml
from samestep.errors import InputError
from samestep.run.folder import RunFolder
from samestep.settings import Config, Free

# How a run was carried out, and where. `evaluate` stays, as it holds a batch that fits in memory.
_LEFT_OUT = {name for name, field in Config.model_fields.items() if Free in field.metadata}
_LEFT_OUT = _LEFT_OUT - {"evaluate"} | {"task", "init_from"}


class Metadata(pydantic.BaseModel):
    """samestep 0.1 wrote only the step, and other programs write none of it."""

    task: str | None = None
    step: pydantic.PositiveInt = 1
    steps: pydantic.PositiveInt = 1
    settings: pydantic.Json[dict[str, Any]] = {}


def metadata_of(folder: RunFolder, progress: dict[str, Any]) -> dict[str, str]:
    """The task is not imported, so its code may be gone."""
    settings = _shared(guess_types(read_yaml(folder.config)))
    return {
        "task": name_of(folder.read_record().task),
        "step": str(progress["step"]),
        "steps": str(progress["steps"]),
        "settings": json.dumps(settings),
    }


def read(path: Path) -> Metadata:
    if path.suffix.lower() != ".safetensors":
        return Metadata()
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    try:
        stored = Metadata.model_validate({"steps": metadata.get("step", 1)} | metadata)
    except pydantic.ValidationError as error:
        raise InputError(
            f"{path} has {error.errors()[0]['loc'][0]!r} in its metadata, but not as samestep "
            "writes it. Export it again, or save its tensors without metadata."
        ) from error
    return stored.model_copy(update={"settings": _shared(stored.settings)})


def _shared(settings: dict[str, Any]) -> dict[str, Any]:
    return without_paths({key: value for key, value in settings.items() if key not in _LEFT_OUT})


def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """They say nothing about the model, and too much about its owner."""
    return {
        key: without_paths(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not _names_a_path(value)
    }


def _names_a_path(value: Any) -> bool:
    if isinstance(value, list):  # A word or a class may begin with a slash, as AudioSet's do.
        texts = (item for item in value if isinstance(item, str) and _names_a_path(item))
        return any(text.startswith("$") or os.path.exists(text) for text in texts)
    return isinstance(value, str) and value != os.sep and value.startswith((os.sep, "${run}/"))
