"""Image files as the RGB pixels that a person labelling them saw."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from workbench.system.errors import InputError
from workbench.system.storage import home_expanded

ExifPolicy = Literal["apply", "ignore"]

MAX_PIXELS = 80_000_000


@dataclass(frozen=True)
class Shape:
    """The size of a photo as it is stored, and the EXIF orientation in which viewers show it."""

    width: int
    height: int
    orientation: int

    @property
    def reoriented(self) -> bool:
        return self.orientation in range(2, 9)

    def size(self, exif: ExifPolicy) -> tuple[int, int]:
        sideways = exif == "apply" and self.orientation in range(5, 9)
        return (self.height, self.width) if sideways else (self.width, self.height)


def read_photo(source: Path | bytes, exif: ExifPolicy = "apply") -> np.ndarray:
    """(height, width, 3) uint8 RGB."""
    with _opened(source) as image:
        if exif == "apply":
            ImageOps.exif_transpose(image, in_place=True)
        return np.array(_rgb(image))


def pixels_of(photo: str | Path | np.ndarray, exif: ExifPolicy) -> np.ndarray:
    if not isinstance(photo, np.ndarray):
        return read_photo(home_expanded(photo), exif)
    if photo.dtype != np.uint8 or photo.ndim != 3 or photo.shape[2] != 3:
        raise InputError(f"A photo is (height, width, 3) RGB uint8, and this is {photo.shape} {photo.dtype}.")
    return photo


def check_photo(path: Path) -> Shape:
    """Decodes the whole file, because a truncated one has a sound header."""
    with _opened(path) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # A JPEG is still read to its end, at an eighth of the size.
        _rgb(image)
        return Shape(width, height, image.getexif().get(ExifTags.Base.Orientation, 1))


def is_readable(path: Path) -> bool:
    try:
        check_photo(path)
    except InputError:
        return False
    return True


@contextmanager
def _opened(source: Path | bytes) -> Iterator[Image.Image]:
    name = "The photo" if isinstance(source, bytes) else source
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{name} is over the limit of {MAX_PIXELS:,} pixels.") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image in a format that Pillow reads.") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow reports a broken PNG as a SyntaxError.
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from error


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a 16-bit photo white.
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
            raise ValueError("its pixels have no fixed white level; save it with 8 or 16 unsigned bits")
        image = Image.fromarray((levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
