"""Whether the objects are found under other names, as when two tools number the classes differently."""

import shlex
from collections.abc import Mapping, Sequence

import numpy as np
from hotcoco.primitives import lsap

from workbench.datasets.annotations import CLASS
from workbench.datasets.dataset import Dataset
from workbench.device.schema.notice import Kind, Notice
from workbench.processing.boxes import Detections
from workbench.scoring.agreement import box_overlaps
from workbench.scoring.scores import evaluate

MOSTLY = 0.8  # of a class's objects. A model that merely confuses two classes gets more than a fifth right
FEWEST_OF_A_CLASS, FEWEST_ALONE = 3, 10  # objects, where another class has moved too, and where none has
FAINT = 0.2  # of a photo's best score. Below it, a detection's class is a mere guess
LISTED = 6


def swapped_names(
    dataset: Dataset, detections: Sequence[Detections], model_names: Mapping[int, str] | None = None
) -> list[Notice]:
    """`model_names` has the model's name for each of the dataset's classes. A file of predictions has none."""
    classes, places = np.unique(_located(dataset, detections), return_inverse=True)
    counts = np.zeros((len(classes), len(classes)), int)  # true class, and the class that it was found as
    np.add.at(counts, tuple(places.reshape(-1, 2).T), 1)
    truths, guesses = lsap(counts + np.eye(len(counts)) / 2, maximize=True)
    moved = [
        (truth, guess)
        for truth, guess in zip(truths, guesses, strict=True)
        if truth != guess and counts[truth, guess] >= max(FEWEST_OF_A_CLASS, MOSTLY * counts[truth].sum())
    ]
    chained = {truth for truth, _ in moved} & {guess for _, guess in moved}
    if counts.sum() - counts.trace() >= max(FEWEST_OF_A_CLASS, counts.sum() / 2):
        moved = moved or [np.unravel_index((counts - np.diag(counts.diagonal())).argmax(), counts.shape)]
    elif not chained:
        moved = [pair for pair in moved if counts[pair] >= FEWEST_ALONE]
    if not moved:
        return []

    names, worst = dataset.classes, sorted(moved, key=lambda pair: -counts[pair])[:LISTED]
    examples = ", ".join(f"{names[classes[guess]]!r} for {names[classes[truth]]!r}" for truth, guess in worst)
    text = f"{counts.sum() - counts.trace():,} of the {counts.sum():,} objects that were located have another class"
    if model_names is None:
        remedy = "Check that both number the classes alike, or give names as `category`."
        return [Notice(Kind.WRONG_SETUP, f"{text} in the predictions, such as {examples}. {remedy}")]
    mapping = {int(classes[guess]): int(classes[truth]) for truth, guess in moved}
    ap = evaluate(
        dataset, [found.relabelled({index: index for index in model_names} | mapping) for found in detections]
    ).metrics["ap"]
    flag = ",".join(f"{model_names[guess]}={names[truth]}" for guess, truth in mapping.items())
    remedy = "Check the order of the names in the data and in the manifest."
    remedy += f" `--class-map {shlex.quote(flag)}` gives {ap or 0:.1f} AP."
    return [Notice(Kind.WRONG_SETUP, f"{text}, such as {examples}. {remedy}")]


def _located(dataset: Dataset, detections: Sequence[Detections]) -> np.ndarray:
    """(n, 2): the true class of each object that some detection covers, and the class that it is taken for."""
    pairs = []
    for index, found in enumerate(detections):
        truths = dataset.boxes(index)
        if len(truths) and len(found):
            # Objects may overlap, so the true class wins unless another scores over twice as much.
            bonus = np.where(truths[:, CLASS, None] == found.classes, 2, 1)
            votes = (box_overlaps(truths[:, :4], found.boxes) >= 0.5) * found.scores * bonus
            sure = votes.max(axis=1) > FAINT * found.scores.max()
            pairs.append(np.column_stack([truths[:, CLASS], found.classes[votes.argmax(axis=1)]])[sure])
    return np.concatenate(pairs or [np.zeros((0, 2))]).astype(int)
