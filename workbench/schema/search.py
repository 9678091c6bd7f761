"""What a search of input sizes tried. Each of its finalists' records holds it."""

from pydantic import BaseModel


class TriedSize(BaseModel):
    size: tuple[int, int]
    ap: float  # in fp32
    images: int  # fewer than all, if it was dropped early
    ms: float  # predicted for the fastest runtime and precision, and end to end if the limits were
    finalist: bool


class SizeSearch(BaseModel):
    model: str
    tried: list[TriedSize]
    stopped: str  # why, in a sentence
    flattery: float  # about how much AP the best size owes to having been chosen on the photos that score it
