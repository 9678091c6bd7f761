"""Signs in a model's detections that its manifest describes it wrongly."""

from collections.abc import Sequence

from workbench.schema.artifact import Artifact
from workbench.schema.detections import Detections

# A decoder that is handed boxes gets hundreds of faint ones, unless the file drops them.
SUSPECT_LOWEST_SCORE = 0.1


def contradictions(artifact: Artifact, detections: Sequence[Detections]) -> list[str]:
    """Warnings, from every photo's detections in the model's own slots."""
    lowest = min((float(found.scores.min()) for found in detections if len(found)), default=0)
    if lowest >= SUSPECT_LOWEST_SCORE and artifact.manifest.decoder not in ("softmax", "sigmoid"):
        return [f"No detection scores below {lowest:.2f}: a confidence threshold seems to be baked in."]
    return []
