"""Reads the weights and checkpoints that other programs wrote, and runs none of their code.

A pickle names the classes and functions that rebuild its objects. Here none is imported: each
name gets a stand-in that only notes what it was given.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from samestep._torch import TENSOR_BUILDERS, tree_leaves
from samestep.errors import InputError
from samestep.state_dicts import uncompiled

_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    **TENSOR_BUILDERS,
}


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """From safetensors, or from a PyTorch file that holds one bare or under a usual key."""
    state = read_file(path)
    if path.suffix.lower() == ".safetensors":
        return state
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    for leaf in tree_leaves(state):
        if isinstance(leaf, Unbuilt):
            raise InputError(
                f"{path} holds more than tensors where its weights should be: a {leaf.name}. Other "
                "Python objects could run code, so they are never built: save the model's "
                "state_dict() alone, or as safetensors."
            )
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}, not a state_dict.")
    return _without_wrappers(state)


def _without_wrappers(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop the prefixes that DDP and torch.compile leave in other programs' checkpoints."""
    plain = {uncompiled(str(key)): value for key, value in state.items()}
    if all(key.startswith("module.") for key in plain):
        return {key.removeprefix("module."): value for key, value in plain.items()}
    return plain


def read_file(path: Path) -> Any:
    """All that the file holds, on the CPU. Whatever is not plain data comes as `Unbuilt`."""
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        try:
            return torch.load(path, "cpu", weights_only=True)
        except pickle.UnpicklingError:
            # Only then: TorchScript and tar files, which bypass the unpickler, raise another error.
            return torch.load(path, "cpu", pickle_module=_INERT_PICKLE, weights_only=False)
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(
            f"{path} is damaged, or holds more than tensors and plain objects "
            f"({type(error).__name__}). Copy it again, or save the model's state_dict() alone, or "
            "as safetensors."
        ) from error


class Unbuilt:
    """An object of a pickle, as the data from which its class would have built it."""

    name: str
    """Of that class or function, with its module."""
    arguments: tuple[Any, ...]
    """Such as the parts of a path."""
    state: Any
    """Usually a dict of its attributes, such as a Namespace's."""
    contents: list[Any]
    """The items of a kind of list, or the (key, value) pairs of a kind of dict."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if cls.name in _BUILDERS:
            return _BUILDERS[cls.name](*arguments)
        self = super().__new__(cls)
        self.arguments, self.state, self.contents = arguments, None, []
        return self

    def __call__(self, *arguments: Any) -> "Unbuilt":
        return type(self)(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.contents.append((key, value))

    def extend(self, items: Iterable[Any]) -> None:
        self.contents.extend(items)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch.storage", "UntypedStorage"):  # PyTorch sees to the typed ones.
            return SimpleNamespace(dtype=torch.uint8)
        # A new class each time, since a pickle can change whatever it is handed.
        return type("Unbuilt", (Unbuilt,), {"name": f"{module}.{name}"})

    def load(self) -> Any:
        of_pytorch = getattr(self, "persistent_load", None)

        def storage_only(saved: Any) -> Any:
            """For a whole model in its old format, PyTorch would look up and compare source."""
            if saved[0] == "module":
                return saved[1]
            if of_pytorch is None or saved[0] != "storage":
                raise pickle.UnpicklingError("an unknown kind of reference")
            return of_pytorch(saved)

        self.persistent_load = storage_only  # type: ignore[assignment]
        return super().load()


_INERT_PICKLE = SimpleNamespace(
    __name__=__name__,
    Unpickler=_Unpickler,
    load=lambda file, **options: _Unpickler(file, **options).load(),
)
