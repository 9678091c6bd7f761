"""A program on a shipped folder, as that folder's README invites: python use_detector.py FOLDER PHOTO."""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.insert(0, sys.argv[1])

from detect import Detector

photo = Path(sys.argv[2])
detector = Detector()
named = Detector(row=detector.row.name, threshold=0.25, threads=1)
answers = {
    "check": detector.check(),
    "row": detector.row.name,
    "threshold": detector.threshold,
    "text": detector(str(photo)),
    "path": named(photo),
    "bytes": Detector(detector.row.name, 0.25, 1)(photo.read_bytes()),
    "array": detector(np.asarray(Image.open(photo))),
}
print(json.dumps(answers))
