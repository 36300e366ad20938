"""PyTorch's private names may change in any release, so one module holds them all."""

import ast
from pathlib import Path

import torch

import samestep

SOURCE = Path(samestep.__file__).parent
ON_INSTANCES = {*vars(torch.nn.Module()), *dir(torch.Tensor), "_schema", "_shutdown_workers"}


def is_private(name):
    return name.startswith("_") and not name.startswith(("__", "_foreach_"))


def private_names(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            root = ast.unparse(node).partition(".")[0]
            if root in ("torch", "nn", "dist", "F") or (
                root != "self" and node.attr in ON_INSTANCES
            ):
                yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if path[0] == "torch" and any(map(is_private, path)):
                    yield ".".join(path)


def test_only_one_module_names_what_is_private_in_pytorch():
    found = {file: list(private_names(file.read_text("utf-8"))) for file in SOURCE.rglob("*.py")}
    assert len(found.pop(SOURCE / "_torch.py")) > 10
    assert {file: names for file, names in found.items() if names} == {}
