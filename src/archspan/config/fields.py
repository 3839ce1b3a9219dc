"""The kinds of value that a setting can have."""

import glob
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from archspan.files import split_function
from archspan.python_values import PREFIX, LocalValue, PortableValue, name_of

YAML_VALUES = str | int | float | list | dict | None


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
    if isinstance(value, str) or callable(value) or not isinstance(value, YAML_VALUES | Iterable):
        return [value]
    return value


def _listed_data(value: object) -> object:
    """A list is of sources, unless it is of rows."""
    if value is None or isinstance(value, str):
        return _listed(value)
    if not isinstance(value, list | tuple) or (value and isinstance(value[0], Mapping)):
        return [value]
    return value


def _unique(name: str, value: object, info: ValidationInfo) -> str:
    """Two lambdas must not be one key of a dict. The context has the values of each name so far."""
    namesakes = (info.context if info.context is not None else {}).setdefault(name, {})
    number = list(namesakes | {id(value): value}).index(id(value)) + 1
    namesakes[id(value)] = value
    return name if number == 1 else f"{name}_{number}"


def _function_value(value: object, as_text: ValidatorFunctionWrapHandler, info: ValidationInfo) -> str:
    if isinstance(value, LocalValue):
        return value
    if callable(value):
        return PortableValue.of(_unique(name_of(value), value, info), value)
    return as_text(value)


def _hook_value(value: object, as_text: ValidatorFunctionWrapHandler, info: ValidationInfo) -> str:
    if isinstance(value, LocalValue):
        return value
    if isinstance(value, YAML_VALUES):
        return as_text(value)
    return LocalValue.of(_unique(name_of(value), value, info), value)


def _data_value(value: object, as_text: ValidatorFunctionWrapHandler, info: ValidationInfo) -> str:
    if isinstance(value, LocalValue):
        return value
    if isinstance(value, Path):
        return as_text(str(value))
    if isinstance(value, Mapping):
        raise ValueError(
            "expected a path, a datasets.Dataset or a list of rows. Of a DatasetDict, give one split"
        )
    if isinstance(value, str) or not isinstance(value, Iterable):
        return as_text(value)
    return LocalValue.of(_unique(PREFIX + type(value).__name__, value, info), value)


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
Function = Annotated[Text, AfterValidator(_absolute_function), WrapValidator(_function_value)]
# It runs in the controller, and may be any object.
Hook = Annotated[Text, AfterValidator(_absolute_function), WrapValidator(_hook_value)]
Listed = BeforeValidator(_listed)
DataSource = Annotated[Text, AfterValidator(_absolute_data), WrapValidator(_data_value)]
Sources = Annotated[list[DataSource], BeforeValidator(_listed_data)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_default=True,
    )
