"""Scans as the network's volumes, from the cache, and what is amiss with them."""

import logging
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np

import samestep
from samestep.data import Files, Prepared, fingerprint, prepare
from samestep.recipes.common.corrections import Corrections, with_new_keys
from samestep.recipes.common.errors import some_of
from samestep.recipes.mri import grid
from samestep.recipes.mri.scans import UNUSABLE, Scan, files_of, finite, is_array, read_scan
from samestep.recipes.mri.settings import Config

log = logging.getLogger(__name__)

_MAX_MISFIT = 4

Notes = dict[str, Any]


def prepare_scans(files: Files, config: Config) -> tuple[Prepared, Corrections]:
    """Each scan's volume, with its "affine" and its "digest". With `prepare_arrays`, float16."""
    volumes = _volumes(files, config)
    notes = {int(index): volumes.meta(index) for index in volumes.readable}
    if stale := _complete(notes, files, config):
        volumes = _volumes(files, config, stale)
        notes = {int(i): notes.get(i, {}) | volumes.meta(i) for i in volumes.readable}
    misfits = [
        f"{files.names[index]} ({mm:.4g} mm)"
        for index, note in notes.items()
        if (mm := note["extent_mm"]) and not 1 / _MAX_MISFIT < mm / config.span_mm < _MAX_MISFIT
    ]
    wild, guessed = (
        [files.names[index] for index, note in notes.items() if note[name]]
        for name in ("is_wild", "is_guessed")
    )
    if misfits:
        log.warning(
            f"These scans are far from span_mm={config.span_mm:g} in size, so the network sees "
            f"little of them: {some_of(misfits)}. Check the voxel size and unit in their headers, "
            "or change span_mm."
        )
    if wild:
        log.warning(
            f"{len(wild):,} scans have voxels far outside the range of their others, which are "
            f"clipped: {some_of(wild)}."
        )
    if guessed:
        log.warning(
            f"{len(guessed):,} scans record no orientation, so they may be mirrored or turned: "
            f"{some_of(guessed)}. Their axes are taken to run to the left, anterior and superior. "
            "If they do not, save them as NIfTI with a qform or an sform."
        )
    unusable = [files.names[i] for i, cause in volumes.failures.items() if UNUSABLE in cause]
    return volumes, {
        "wild voxels are clipped": wild,
        "blank scans and those of an absurd size are left out": unusable,
    }


def _volumes(files: Files, config: Config, stale: Container[Path] = ()) -> Prepared:
    def convert(path: Path) -> tuple[np.ndarray, Notes]:
        scan = read_scan(path, config.span_mm, config.channels)
        if is_stored := is_array(path) and not config.prepare_arrays:
            volume, affine = _as_stored(path, scan, config)
        else:
            volume, affine = grid.to_grid(scan, config.grid_size, config.span_mm)
        if not volume.any():
            raise samestep.InputError(
                f"{path} {UNUSABLE} it is blank, as after a failed conversion or skull stripping. "
                "Make it again, or leave it out."
            )
        volume = volume.astype(np.float16 if config.prepare_arrays else np.float32)
        meta = {"affine": affine, "digest": _digest(volume), "extent_mm": scan.extent_mm}
        return volume, meta | _notes(scan) | ({"is_wild": False} if is_stored else {})

    settings = {"version": 2, "grid_size": config.grid_size, "span_mm": config.span_mm}
    if config.channels > 1 or not config.prepare_arrays:
        settings |= {"channels": config.channels, "prepare_arrays": config.prepare_arrays}
    keys = with_new_keys(stale, files_of)
    return prepare(files, convert, name="scans", settings=settings, companions=keys)


def _as_stored(path: Path, scan: Scan, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """The original's loader scales bytes to 1, and no other type."""
    volume, affine = grid.as_it_is(scan)
    if volume.shape != config.volume_shape:
        raise samestep.InputError(
            f"{path} has the shape {volume.shape}, and the network takes {config.volume_shape}. "
            "Resize it, or give prepare_arrays=true to have it resized and standardised."
        )
    return volume / 255 if np.load(path, mmap_mode="r").dtype == np.uint8 else volume, affine


def _notes(scan: Scan) -> Notes:
    channels = map(finite, scan.channels)
    return {"is_wild": any(map(grid.tame_range, channels)), "is_guessed": scan.is_guessed}


def _digest(volume: np.ndarray) -> str:
    return fingerprint(volume)[:16]


def _complete(notes: dict[int, Notes], files: Files, config: Config) -> set[Path]:
    """Add the notes that entries of samestep 0.1 lack. Returns the files whose entry is wrong."""

    def examine(path: Path) -> tuple[np.ndarray, Notes]:
        try:
            return np.zeros(0), _notes(read_scan(path, config.span_mm))
        except samestep.InputError:  # Preparing it again gives the cause.
            return np.zeros(0), {"is_wild": True, "is_guessed": False}

    old = [index for index, note in notes.items() if "is_wild" not in note]
    if not old:
        return set()
    settings = {"version": 1, "span_mm": config.span_mm}
    found = prepare(
        files.take(old), examine, name="scan notes", settings=settings, companions=files_of
    )
    for place, index in enumerate(old):
        notes[index] |= found.meta(place)
    blank = _digest(np.zeros((config.grid_size,) * 3, np.float16))
    return {files[i] for i in old if notes[i]["is_wild"] or notes[i]["digest"] == blank}
