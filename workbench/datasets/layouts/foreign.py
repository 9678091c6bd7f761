"""Layouts that are not read, recognised so that the user can be told the way out."""

import re
from pathlib import Path

from workbench.datasets.layouts.paths import find_files
from workbench.device.system.errors import InputError

HEAD_BYTES = 100_000
FILES_TO_LOOK_AT = 20
# A suffix, what the start of such a file holds, and what to say.
FOREIGN = [
    (
        ".json",
        rb'"shapes"\s*:\s*\[',
        "LabelMe's format, with a JSON file for each photo, which is not read. Convert it to COCO, as with the "
        "labelme2coco package, and give that file",
    ),
    (
        ".xml",
        rb"<annotations>.*<(image|track|meta)\b",
        "CVAT's own XML, which is not read. Export the task from CVAT as COCO 1.0, YOLO or Pascal VOC",
    ),
]


def refuse_foreign(path: Path) -> None:
    for suffix, pattern, verdict in FOREIGN:
        files = [path] if path.is_file() else [path / name for name in find_files(path, {suffix})[:FILES_TO_LOOK_AT]]
        for file in (file for file in files if file.suffix.lower() == suffix):
            with file.open("rb") as content:
                if re.search(pattern, head := content.read(HEAD_BYTES), re.DOTALL) and b'"images"' not in head:
                    raise InputError(f"{path} is in {verdict}.")
