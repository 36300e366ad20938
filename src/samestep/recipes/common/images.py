"""Reading a picture as a viewer shows it: upright, in 8-bit RGB."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import samestep

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 120_000_000

# Pillow goes by content, and would hand a PostScript file with any name to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")


def read_image(path: Path) -> np.ndarray:
    """A file's first picture as writable (height, width, 3) uint8, turned as its EXIF says.

    Transparency is dropped. A file that is damaged, or over `MAX_PIXELS`, raises `InputError`.
    """
    pillow = samestep.require("PIL.Image", "hand")
    operations = samestep.require("PIL.ImageOps", "hand")
    pillow.init()
    formats = [name for name in _FORMATS if name in pillow.OPEN]
    too_large = f"it has more than {MAX_PIXELS // 10**6} megapixels. Save a smaller copy"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
            warnings.filterwarnings("ignore", ".*could not be identified because")
            with pillow.open(path, formats=formats) as image:
                if image.width * image.height <= MAX_PIXELS:
                    operations.exif_transpose(image, in_place=True)
                    return _as_rgb(image)
        reason = too_large
    except pillow.DecompressionBombError:
        reason = too_large
    except pillow.UnidentifiedImageError:
        reason = "it is empty, damaged or of another kind. Save it as JPEG or PNG"
    except Exception as error:  # Pillow's decoders raise half a dozen types on damaged data
        reason = getattr(error, "strerror", None) or f"it is damaged ({error})"
    raise samestep.InputError(f"Cannot read the image {path}: {reason}.")


def _as_rgb(image: "Image") -> np.ndarray:
    if image.mode[0] in "IF":
        # Pillow's own conversion clips these at 255, which turns a 16-bit picture white.
        grey = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0).clip(min=0)
        peak = grey.max()
        if image.mode == "F" and peak <= 1:
            grey *= 255
        elif peak > 255:
            grey *= 255 / max(peak, 65535)
        return np.repeat(grey.round().astype(np.uint8)[..., None], 3, axis=2)
    if image.mode == "P":
        image = image.convert("RGBA")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
