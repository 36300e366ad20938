"""Folders that hold a subfolder for each of some steps, as checkpoints/ and samples/ do."""

import re
from pathlib import Path


def step_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}"


def saved_steps(folder: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return sorted(int(match[1]) for match in names if match)
