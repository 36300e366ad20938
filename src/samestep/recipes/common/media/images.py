"""Reading a picture as a viewer shows it: upright, in 8-bit RGB."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import samestep
from samestep.data import Files, prepare
from samestep.recipes.common.errors import some_of

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

MAX_PIXELS = 120_000_000
BIT_DEPTHS = (8, 10, 12, 14, 16)
FEW_LEVELS = 16

# Pillow goes by content, and would hand a PostScript file with any name to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
_ORIENTATION_TAG = 274
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def read_image(path: Path, white: float | None = None) -> np.ndarray:
    """`read_picture` as writable (height, width, 3) uint8."""
    return np.array(read_picture(path, white))


def read_picture(path: Path, white: float | None = None) -> "Image":
    """A file's first picture in RGB, turned as its EXIF says.

    Transparency is dropped. A file that is damaged, or over `MAX_PIXELS`, raises `InputError`.
    white: for grey of more than 8 bits, the value that becomes 255. None is `white_of` its own.
    """
    with _opened(path) as image:
        image.load()  # While the file is open. It also turns a TIFF, and removes its tag.
        upright = _upright(image)
        if not _is_deep(upright):
            upright = upright.convert("RGBA") if upright.mode == "P" else upright
            return upright if upright.mode == "RGB" else upright.convert("RGB")
        # Pillow's own conversion clips these at 255, which turns a 16-bit picture white.
        grey = _deep_values(upright)
    grey *= 255 / (white or white_of(float(grey.max()), upright.mode == "F"))
    levels = grey.clip(max=255).round().astype(np.uint8)
    return samestep.require("PIL.Image", "hand").fromarray(levels).convert("RGB")


class GreyScale(NamedTuple):
    """How pictures that belong together become 8 bits."""

    white: float
    levels: int
    """How many of the 256 lie between their darkest and their brightest value."""
    is_corrected: bool
    """samestep 0.1, which took each picture for 8 or 16 bits by itself, gave other pixels."""


def grey_scale(paths: Sequence[Path]) -> GreyScale | None:
    """One scale for all of `paths`, or None if the first is not grey of more than 8 bits."""
    darkest, peaks, is_float = np.inf, [], False
    for path in paths:
        # A damaged picture is named when it is read.
        with suppress(samestep.InputError), _opened(path) as image:
            if _is_deep(image):
                grey, is_float = _deep_values(image), image.mode == "F"
                darkest = min(darkest, grey.min())
                peaks.append(float(grey.max()))
        if not peaks:
            return None
    white = white_of(max(peaks), is_float)
    each = (white_of(peak, is_float, depths=(8, 16)) for peak in peaks if peak)
    levels = round(255 * (max(peaks) - darkest) / white) + 1
    return GreyScale(white, levels, any(own != white for own in each))


def white_of(peak: float, is_float: bool, depths: Sequence[int] = BIT_DEPTHS) -> float:
    """The top of the fewest bits that hold `peak`: cameras store 10 or 12 bits in 16."""
    tops = [1] * is_float + [2**bits - 1 for bits in depths]
    return next((top for top in tops if peak <= top), peak)


def grey_scales(files: Files, pictures: Callable[[Path], list[Path]]) -> dict[str, GreyScale]:
    """By name, the scale of those `files` whose `pictures` are deep grey. Flat ones are named."""

    def examine(path: Path) -> np.ndarray:
        return np.array(grey_scale(pictures(path)) or (), np.float64)

    if not files:
        return {}
    found = prepare(files, examine, name="grey scales", settings={"version": 1})
    rows = ((files.names[index], found[index].tolist()) for index in found.readable)
    scales = {name: GreyScale(row[0], int(row[1]), bool(row[2])) for name, row in rows if row}
    if flat := [f"{name} ({s.levels})" for name, s in scales.items() if s.levels < FEW_LEVELS]:
        log.warning(
            "In 8 bits, few levels of grey remain of %s. Stretch the pictures' contrast first.",
            some_of(flat),
        )
    return scales


@contextmanager
def _opened(path: Path) -> Iterator["Image"]:
    """Whatever goes wrong with the picture, also inside the block, is an `InputError`."""
    pillow = samestep.require("PIL.Image", "hand")
    pillow.init()
    formats = [name for name in _FORMATS if name in pillow.OPEN]
    too_large = f"it has more than {MAX_PIXELS // 10**6} megapixels. Save a smaller copy"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
            warnings.filterwarnings("ignore", ".*could not be identified because")
            with pillow.open(path, formats=formats) as image:
                if image.width * image.height <= MAX_PIXELS:
                    yield image
                    return
        reason = too_large
    except pillow.DecompressionBombError:
        reason = too_large
    except pillow.UnidentifiedImageError:
        reason = "it is empty, damaged or of another kind. Save it as JPEG or PNG"
    except Exception as error:  # Pillow's decoders raise half a dozen types on damaged data
        reason = getattr(error, "strerror", None) or f"it is damaged ({error})"
    raise samestep.InputError(f"Cannot read the image {path}: {reason}.")


def _upright(image: "Image") -> "Image":
    """`exif_transpose` would also write every other tag anew, and fail on one of an odd type."""
    turn = _TURNS.get(image.getexif().get(_ORIENTATION_TAG, 1))
    return image.transpose(samestep.require("PIL.Image", "hand").Transpose[turn]) if turn else image


def _is_deep(image: "Image") -> bool:
    return image.mode[0] in "IF"


def _deep_values(image: "Image") -> np.ndarray:
    return np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0).clip(min=0)
