"""Where a photo lies inside the model's input."""

from typing import NamedTuple

from workbench.device.schema.manifest import Processing


class Placement(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def place(photo_size: tuple[int, int], processing: Processing) -> Placement:
    """Sizes are (height, width). A letterbox is centred, with any odd pixel of padding below and to the right."""
    height, width = processing.size
    if processing.resize == "stretch":
        return Placement(0, 0, height, width)
    gain = min(height / photo_size[0], width / photo_size[1])
    inner_height, inner_width = (max(1, round(side * gain)) for side in photo_size)
    return Placement((height - inner_height) // 2, (width - inner_width) // 2, inner_height, inner_width)
