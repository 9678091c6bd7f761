"""Photos in, detections out as one JSON list. In your own program: `from detect import Detector`."""

import argparse
import json
import os
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
sys.path.append(str(FOLDER))

from workbench.shipping.shipped_detector import ShippedDetector  # noqa: E402
from workbench.system.errors import InputError, UnavailableError  # noqa: E402


class Detector(ShippedDetector):
    """`Detector()(photo)` gives a list of `category`, `bbox` (x, y, width, height) and `score`."""

    def __init__(self, row: str | None = None, threshold: float | None = None, threads: int | None = None) -> None:
        super().__init__(FOLDER, row, threshold, threads)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", type=Path, metavar="PHOTO")
    parser.add_argument("--threshold", type=float, help="the lowest score to keep; the default is the measured one")
    parser.add_argument("--row", help="which of the rows in README.md; the default is the first")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--check", action="store_true", help="test whether this machine computes the same")
    options = parser.parse_args()
    if not (options.photos or options.check):
        parser.error("give a photo, or --check")
    for photo in options.photos:
        if not photo.is_file():
            parser.error(f"{photo} is not a file")
    # Runtimes print from native code, which must not end up in the JSON.
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        detector = Detector(options.row, options.threshold, options.threads)
    except (InputError, UnavailableError) as error:
        parser.error(str(error))
    except ModuleNotFoundError as error:
        parser.error(f"{error}. Run: pip install --no-deps -r {FOLDER / 'requirements.txt'}")
    if options.check:
        if fault := detector.check():
            sys.exit(fault)
        print("The check passed.", file=sys.stderr if options.photos else output, flush=True)
    if not options.photos:
        return 0
    photos = list(dict.fromkeys(Path(os.path.abspath(photo)) for photo in options.photos))  # noqa: PTH100 - keeps links
    root, found, unread = os.path.commonpath([photo.parent for photo in photos]), [], 0
    for photo in photos:
        try:
            found += [{"file_name": photo.relative_to(root).as_posix(), **each} for each in detector(photo)]
        except ValueError as error:  # also InputError
            print(error if str(photo) in str(error) else f"{photo}: {error}", file=sys.stderr)
            unread += 1
    print(json.dumps(found), file=output, flush=True)
    return 1 if unread else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
