"""The fields of COCO's annotation and results files, and messages for files that break them."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from workbench.system.errors import InputError

MAX_JSON_BYTES = 500_000_000  # Admits COCO's train2017.

T = TypeVar("T")


def _id_as_written(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():  # An id that has been through pandas.
        return int(value)
    if type(value) not in (int, str):
        raise ValueError("an id is a whole number or text")
    return value


def _tidy(name: str) -> str:
    """One spelling for names that look alike, and nothing in them that breaks a line of a table."""
    return re.sub(r"[\s\x00-\x1f]+", " ", unicodedata.normalize("NFC", name)).strip()


Id = Annotated[int | str, BeforeValidator(_id_as_written)]
Box = Annotated[list[FiniteFloat], Field(min_length=4, max_length=4)]


class Entry(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("an object in braces is expected")
        return {name: value for name, value in fields.items() if value not in (None, "")}


class ImageEntry(Entry):
    id: Id
    file_name: str = ""
    width: NonNegativeInt = 0  # Label Studio gives no size for a photo without boxes.
    height: NonNegativeInt = 0


class Category(Entry):
    id: Id
    name: Annotated[str, AfterValidator(_tidy)]
    supercategory: Any = None


class Annotation(Entry):
    """Its own id is not read: tools repeat it or start it at 0, and pycocotools then scores wrongly."""

    image_id: Id
    category_id: Id
    bbox: Box
    area: FiniteFloat = 0
    iscrowd: bool = False


class AnnotationFile(Entry):
    images: list[ImageEntry] = Field(min_length=1)
    categories: list[Category]
    annotations: list[Annotation]


class Prediction(Entry):
    image_id: Id
    category_id: Id
    bbox: Box
    score: FiniteFloat


def read_json(path: Path) -> Any:
    try:
        if (size := path.stat().st_size) <= MAX_JSON_BYTES:
            return json.loads(path.read_bytes(), object_hook=_without_masks)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not JSON in UTF-8 (see byte {error.start:,}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON, or is cut short: {error}.") from error
    raise InputError(f"{path} has {size / 1e6:,.0f} MB, and the limit is {MAX_JSON_BYTES / 1e6:,.0f} MB. Split it.")


def _without_masks(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)  # Most of a file's weight in memory.
    return entry


def validated(schema: TypeAdapter[T], content: Any, where: str) -> T:
    try:
        return schema.validate_python(content)
    except ValidationError as error:
        fault = error.errors()[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
        cause = fault["msg"].removeprefix("Value error, ")
        cause = "is missing" if fault["type"] == "missing" else f"is {fault['input']!r:.60}: {cause}"
        more = f" There are {error.error_count():,} such faults." if error.error_count() > 1 else ""
        raise InputError(f"{where}: {place or 'the content'} {cause}.{more}") from None


def check_box_convention(boxes: np.ndarray, sizes: np.ndarray, path: Path) -> None:
    """Refuses (n, 4) boxes in another convention, which would score low without failing. `sizes` is (n, 2), or 0."""
    expected = "COCO boxes are [x, y, width, height] in pixels."
    if len(boxes) and boxes[:, 2:].any() and boxes.max() < 2:
        raise InputError(f"The boxes in {path} are fractions of the image. {expected}")
    outside = ((boxes[:, :2] + boxes[:, 2:] > 1.1 * sizes) & (sizes > 0)).any(axis=1)
    if outside.sum() >= max(5, len(boxes) / 5) and (boxes[:, 2:] >= boxes[:, :2]).all():
        raise InputError(f"The boxes in {path} look like corners, [x1, y1, x2, y2]. {expected}")
