"""What the verdict and the report go by. A results folder keeps these beside its records."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


Count = Annotated[int, BeforeValidator(_no_boolean), Field(ge=1)]
Positive = Annotated[float, BeforeValidator(_no_boolean), Field(gt=0, allow_inf_nan=False)]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = {name: os.fspath(value) if isinstance(value, Path) else value for name, value in fields.items()}
        fields = {name: value.strip() if isinstance(value, str) else value for name, value in fields.items()}
        return {
            name: value
            for name, value in fields.items()
            if value is not None and not (isinstance(value, str) and value.lower() in ("", "none", "null"))
        }


class Limits(Options):
    """What the row to ship must meet."""

    max_latency_ms: Positive | None = Field(None, description="Limit on the median latency.")
    max_p90_ms: Positive | None = Field(None, description="Limit on the 90th percentile of latency.")
    max_memory_mb: Positive | None = Field(None, description="Limit on the peak memory of the process.")
    max_size_mb: Positive | None = Field(None, description="Limit on the size of the model file.")
    min_ap: float | None = Field(None, ge=0, le=100, description="The lowest acceptable AP, from 0 to 100.")
    ap_tolerance: Annotated[float, BeforeValidator(_no_boolean)] = Field(
        0.1, ge=0, le=100, description="AP points to give up for a faster row."
    )
    end_to_end: bool = Field(False, description="Count pre- and post-processing in the latency.")


class ReportOptions(Limits):
    photos: int = Field(0, ge=0, le=50, description="Show this many photos on which two rows disagree.")
