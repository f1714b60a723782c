"""The settings of one watched directory."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

WATCH_AE_TITLE = "WATCH"
"""The calling AE title of every object from a watched directory."""

PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_PLACEHOLDER_NAMES = ("patient", "date", "year", "month", "day", "eye", "modality")


def _check_directory(directory: str) -> str:
    if not Path(directory).is_absolute():
        raise ValueError("must be an absolute path on this machine, such as the mount point of the share")
    return str(Path(directory))


def _check_pattern(pattern: str) -> str:
    names = PLACEHOLDER.findall(pattern)
    if len(set(names) & set(_PLACEHOLDER_NAMES)) < len(names):
        choices = ", ".join(f"{{{name}}}" for name in _PLACEHOLDER_NAMES)
        raise ValueError(f"the placeholders are {choices}, and none may be repeated")
    date_names = set(names) & {"date", "year", "month", "day"}
    if "patient" not in names or date_names not in ({"date"}, {"year", "month", "day"}):
        raise ValueError("it needs {patient}, and either {date} or {year}, {month} and {day}")
    return pattern.replace("\\", "/").strip("/")


class WatchSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    directory: Annotated[str, AfterValidator(_check_directory)]
    pattern: Annotated[str, AfterValidator(_check_pattern)] = "{patient}/{date}/{eye}"
    modality: Literal["fundus", "ivcm"] | None = None
    device: Annotated[str, Field(pattern=r"^[^\\\x00-\x1f]{0,64}$")] = ""
    trusted: bool = False
    stable_seconds: Annotated[float, Field(ge=0, le=3600)] = 5
    stall_seconds: Annotated[float, Field(ge=0, le=3600)] = 60
