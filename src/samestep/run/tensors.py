"""Writes tensors to a file, and names a tensor by its content."""

import json
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor


def write_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None) -> None:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:  # It wraps the operating system's errors.
        raise OSError(str(error)) from error
    if len(metadata or ()) > 1:
        _sort_metadata(path)
    # safetensors leaves the file readable by its owner alone.
    path.chmod(path.parent.stat().st_mode & 0o644)


def _sort_metadata(path: Path) -> None:
    """Each process writes it in another order, so equal weights would give different files."""
    with path.open("r+b") as file:
        header = json.loads(file.read(size := int.from_bytes(file.read(8), "little")))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        if len(text) <= size:  # The tensors follow, and must not move.
            file.seek(8)
            file.write(text.ljust(size))


def digest_of(tensor: Tensor) -> str:
    """Of a dense tensor's type, shape and bits, whatever its device and its layout in memory."""
    digest = xxhash.xxh3_128(f"{tensor.dtype} {list(tensor.shape)}".encode())
    flat = plain_copy(tensor).view(-1)
    digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def plain_copy(tensor: Tensor) -> Tensor:
    """Contiguous, unshared and in the host's memory, as safetensors needs."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
