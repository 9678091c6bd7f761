"""Detections drawn on a photo, with Pillow alone."""

import zlib
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def with_boxes(pixels: np.ndarray, detections: list[dict[str, Any]]) -> Image.Image:
    photo = Image.fromarray(pixels)
    pen, font = ImageDraw.Draw(photo), ImageFont.load_default(max(10, min(photo.size) // 40))
    for found in reversed(detections):  # so that the best label lies on top
        (x, y, width, height), label = found["bbox"], f"{' '.join(found['category'].split())} {found['score']:.2f}"
        colour = f"hsl({zlib.crc32(found['category'].encode()) % 360}, 90%, 65%)"
        pen.rectangle(
            (x, y, x + max(width, 0), y + max(height, 0)), outline=colour, width=max(1, min(photo.size) // 300)
        )
        _, _, label_width, label_height = pen.textbbox((0, 0), label, font)
        corner = max(0, min(x, photo.width - label_width)), max(0, y - label_height - 1)
        pen.rectangle((corner, (corner[0] + label_width, corner[1] + label_height + 1)), colour)
        pen.text(corner, label, "black", font)
    return photo
