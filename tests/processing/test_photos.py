import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from workbench.device.system.errors import InputError
from workbench.processing import photos
from workbench.processing.photos import check_photo, read_photo

NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "value", "kind", "expected"),
    [
        ("L", 90, "PNG", (90, 90, 90)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("P", (200, 10, 30), "PNG", (200, 10, 30)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (200, 10, 30, 255), "PNG", (200, 10, 30)),
        ("RGBA", (200, 10, 30, 0), "PNG", (255, 255, 255)),
        ("LA", (90, 255), "PNG", (90, 90, 90)),
        ("I;16", 90 * 257, "PNG", (90, 90, 90)),
        ("I;16B", 90 * 257, "TIFF", (90, 90, 90)),
        ("I", 90 * 257, "PPM", (90, 90, 90)),
    ],
)
def test_every_mode_becomes_rgb(mode, value, kind, expected):
    pixels = read_photo(encoded(Image.new(mode, (6, 4), value), kind))
    assert (pixels.shape, pixels.dtype) == ((4, 6, 3), np.uint8)
    assert (pixels == expected).all()


def test_floats_have_no_white_level():
    with pytest.raises(InputError, match="white level"):
        read_photo(encoded(Image.new("F", (6, 4), 0.5), "TIFF"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_orientation(tmp_path, kind, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / "photo"
    path.write_bytes(encoded(Image.fromarray(NOISE), kind, exif=exif))
    stored = read_photo(encoded(Image.fromarray(NOISE), kind))
    assert np.array_equal(read_photo(path), np.rot90(stored, turns))
    if kind != "TIFF":  # Pillow always turns those.
        assert np.array_equal(read_photo(path, "ignore"), stored)
    for policy in ("apply", "ignore"):
        assert check_photo(path).size(policy) == read_photo(path, policy).shape[1::-1]


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_shown_as_pillow_shows_it(orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    content = encoded(Image.fromarray(NOISE), "JPEG", exif=exif)
    assert np.array_equal(read_photo(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "WEBP", "TIFF"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.95])
def test_a_truncated_file_is_named(tmp_path, kind, kept):
    whole = encoded(Image.fromarray(NOISE), kind)
    (tmp_path / "cut").write_bytes(whole[: int(kept * len(whole))])
    for read in (check_photo, read_photo):
        with pytest.raises(InputError, match="cut"):
            read(tmp_path / "cut")


def test_the_pixel_limit_is_checked_before_decoding(monkeypatch):
    monkeypatch.setattr(photos, "MAX_PIXELS", 1000)
    with pytest.raises(InputError, match="limit of 1,000 pixels"):
        read_photo(encoded(Image.fromarray(NOISE), "PNG")[:100])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}, {"keep_rgb": True}])
def test_a_jpeg_has_pillows_pixels(options):
    content = encoded(Image.fromarray(NOISE[:45, :61]), "JPEG", **options)
    assert np.array_equal(read_photo(content), Image.open(io.BytesIO(content)))
    with pytest.raises(InputError, match="truncated"):
        read_photo(content[:-40])
