"""Telling media from stray files, whatever their suffixes."""

import re

from samestep.data.text import to_text

USUAL_SUFFIXES = {
    "audio": "aac aif aifc aiff amr au caf flac m4a mka mp2 mp3 oga ogg opus sph w64 wav wma wv",
    "video": "3gp avi flv gif m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv ts webm wmv y4m",
    "image": "avif bmp gif heic jp2 jpeg jpg mpo pbm pgm png pnm ppm tif tiff webp",
    "volume": "brik dcm hdr head img mgh mgz mnc nii npy par rec",
}

# How files begin that certainly hold no other kind. MP4, Ogg and Matroska may hold sound or
# pictures, and a GIF may be an image or a video, so those are left to the decoder.
_SIGNATURES = {
    "audio": rb"RIFF....WAVE|RF64|fLaC|ID3|FORM....AIF|\.snd|caff|....ftypM4A ",
    "image": rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0",
    "volume": rb"\x93NUMPY|.{128}DICM|.{344}n[+i]1\0",
    "document": (
        rb"%PDF|PK\x03\x04|\xd0\xcf\x11\xe0|Rar!|7z\xbc\xaf|BZh|\xfd7zXZ|.{257}ustar|\x7fELF"
        rb"|\x1f\x8b|SQLite|PAR1|\x89HDF|MATLAB|\x80[\x02-\x05][\x95}\](c]|.{4}\0{4}\{\""
    ),
}
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")


class KindFilter:
    """The test of whether a file may hold one of some kinds of media. No kinds admit any file."""

    def __init__(self, kind: str | tuple[str, ...] | None) -> None:
        self.names = (kind,) if isinstance(kind, str) else tuple(kind or ())
        if not set(self.names) <= set(USUAL_SUFFIXES):
            raise ValueError(f"kind must be among {', '.join(USUAL_SUFFIXES)}, not {kind!r}")
        self._suffixes = {suffix for name in self.names for suffix in USUAL_SUFFIXES[name].split()}
        others = [pattern for name, pattern in _SIGNATURES.items() if name not in self.names]
        self._other = re.compile(b"|".join(others), re.DOTALL)

    def __str__(self) -> str:
        return " or ".join(self.names) + " files" if self.names else "files"

    def admit(self, path: str) -> bool:
        """A usual suffix is enough, so that a damaged file reaches the decoder and is named."""
        name = path.lower().removesuffix(".gz").removesuffix(".bz2").removesuffix(".zst")
        if not self.names or name.rpartition(".")[2] in self._suffixes:
            return True
        try:
            with open(path, "rb") as file:
                start = file.read(1024)
        except OSError:
            return True
        return not (_is_text(start) or self._other.match(start))


def _is_text(start: bytes) -> bool:
    if not _CONTROL.search(start):
        return True
    text = to_text(start)  # UTF-16 and UTF-32 are full of zero bytes.
    return text is not None and "".join(text.split()).isprintable()
