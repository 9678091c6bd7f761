"""What a detector found in one photo."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

BOX = ["x", "y", "width", "height"]


@dataclass(frozen=True, eq=False)
class Detections:
    boxes: np.ndarray  # (n, 4): x, y, width and height, in the photo's pixels
    scores: np.ndarray  # (n,)
    classes: np.ndarray  # (n,) the model's slots, until `relabelled` makes them a dataset's classes

    @classmethod
    def from_rows(cls, rows: Any) -> "Detections":
        """The inverse of `np.asarray`."""
        rows = np.reshape(rows, (-1, 6))
        return cls(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """(n, 6): box, score, class. The form in which they are stored."""
        return np.column_stack([self.boxes, self.scores, self.classes]).astype(dtype or float)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Detections":
        return Detections(self.boxes[chosen], self.scores[chosen], self.classes[chosen])

    def above(self, threshold: float) -> "Detections":
        return self[self.scores >= threshold]

    def relabelled(self, index: Mapping[int, int]) -> "Detections":
        """With each class replaced by its entry in `index`. Those that have none are dropped."""
        classes = np.array([index.get(slot, -1) for slot in self.classes.tolist()], int)
        return Detections(self.boxes, self.scores, classes)[classes >= 0]
