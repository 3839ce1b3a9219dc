"""The kinds of value that a setting can have."""

import glob
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from archspan.files import split_function


def _no_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _absolute_if_local(name: str) -> str:
    """A name may be a hub id or a built-in. Paths are pinned, so that the saved config runs anywhere."""
    return _absolute(name) if name.startswith(("~", ".")) or Path(name).exists() else name


def _absolute_data(name: str) -> str:
    """Globs and `folder:split` are pinned too."""
    path = name.partition(":")[0]
    if not name.startswith("~") and re.search(r"[*?[]", path) and not Path(path).exists():
        return str(Path(glob.escape(str(Path.cwd())), name))
    is_folder = Path(path).is_dir() and not name.startswith("builtin:")
    return _absolute(name) if is_folder else _absolute_if_local(name)


def _absolute_function(spec: str) -> str:
    path, name = split_function(spec)
    if not path.endswith((".py", ".yaml", ".yml")):
        return spec
    return f"{_absolute(path)}:{name}" if name else _absolute(path)


def _listed(value: object) -> object:
    if value is None:
        return []
    if isinstance(value, str):
        return [value]
    return value


Number = BeforeValidator(_no_truth_value)
Count = Annotated[int, Field(ge=0), Number]
Size = Annotated[int, Field(ge=1), Number]
Amount = Annotated[float, Field(ge=0), Number]
Positive = Annotated[float, Field(gt=0), Number]
Fraction = Annotated[float, Field(ge=0, le=1), Number]
Beta = Annotated[float, Field(ge=0, lt=1), Number]
Text = Annotated[str, Field(min_length=1, max_length=4096)]
LocalPath = Annotated[Text, AfterValidator(_absolute)]
Source = Annotated[Text, AfterValidator(_absolute_if_local)]
Function = Annotated[Text, AfterValidator(_absolute_function)]
Listed = BeforeValidator(_listed)
Sources = Annotated[list[Annotated[Text, AfterValidator(_absolute_data)]], Listed]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_default=True,
    )
