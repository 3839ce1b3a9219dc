"""A YAML file and `key=value` overrides become a checked config."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import NamedTuple, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from archspan.errors import UserError, suggest
from archspan.types import JsonObject, JsonValue

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    """Scalars as people mean them: 1e-6 is a number; 010 is not octal; dates and 1:30 are text."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(("null", "bool", "merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, JsonValue]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"[-+]?(0|[1-9][0-9_]*)$"), None)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$"), None
)


class Setting(NamedTuple):
    """An override whose value is Python's, and is not parsed."""

    key: str
    value: object


Override = str | Setting


def load_config[C: BaseModel](
    kind: type[C], source: Path | JsonObject, overrides: Iterable[Override] = ()
) -> C:
    values = read_sections(source) if isinstance(source, Path) else dict(source)
    for override in overrides:
        _apply(values, override if isinstance(override, Setting) else _parse(override, kind))
    return validate(kind, values)


def validate[C: BaseModel](kind: type[C], values: JsonObject) -> C:
    # An absent or empty section is taken as {}, so that the message names the key that it lacks.
    required: JsonObject = {name: {} for name, field in kind.model_fields.items() if field.is_required()}
    values = required | {
        name: value for name, value in values.items() if value is not None or name not in kind.model_fields
    }
    try:
        return kind.model_validate(values, context={})
    except ValidationError as error:
        raise UserError("\n".join(_explain(kind, problem) for problem in error.errors()[:5])) from None


def dump_config(config: BaseModel) -> str:
    return yaml.dump(config.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either this loader or a stock one would not read back as text."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?$"), None)


def read_sections(path: Path) -> JsonObject:
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a config.")
    values = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold sections such as `model:` and `data:`.")
    return values or {}


def parse_yaml(text: bytes | str, where: str) -> JsonValue:
    try:
        _check_size(yaml.compose(text, _Loader), where)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{where} is not YAML in UTF-8: {error}") from None
    except RecursionError:
        raise UserError(f"{where} nests deeper than {MAX_DEPTH} levels.") from None


def _check_size(root: yaml.Node | None, where: str) -> None:
    """Aliases can make a small file expand without bound."""

    for count, _ in enumerate(_walk(root, depth=0)):
        if count > MAX_VALUES:
            raise UserError(f"{where} expands to more than {MAX_VALUES:,} values.")


def _walk(node: yaml.Node | None, depth: int) -> Iterator[yaml.Node | None]:
    if depth > MAX_DEPTH:
        raise RecursionError
    yield node
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield from _walk(key, depth + 1)
            yield from _walk(value, depth + 1)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _walk(item, depth + 1)


def _parse(override: str, kind: type[BaseModel]) -> Setting:
    key, separator, text = str(override).partition("=")
    if not separator or not key or not isinstance(override, str):
        raise UserError(f"{override!r:.200} is not an override. Write key=value, such as optim.lr=1e-5.")
    *parents, name = key.split(".")
    # A path is text even if it looks like a number or holds a # or a colon.
    is_text = _fields(kind, parents).get(name) is str and text[:1] not in "'\""
    is_prose = key == "data.system_prompt" and text != "null" and text[:1] not in "'\""
    return Setting(key, text if is_text or is_prose else parse_yaml(text, key))


def _apply(values: JsonObject, setting: Setting) -> None:
    *parents, name = setting.key.split(".")
    section = values
    for parent in parents:
        inner = section.get(parent) or {}
        if not isinstance(inner, dict):
            raise UserError(f"{setting.key}: {parent} is a value, not a section.")
        section[parent] = dict(inner)  # a copy, since YAML aliases may share the section
        section = section[parent]
    section[name] = setting.value


def _fields(kind: object, location: Sequence[str]) -> dict[str, object]:
    """The keys and types of the section at a location."""
    members: dict[str, object] = {}
    for option in (kind, *get_args(kind)):
        if isinstance(option, type) and issubclass(option, BaseModel):
            members = {name: field.annotation for name, field in option.model_fields.items()}
        elif is_dataclass(option):
            members = {field.name: field.type for field in fields(option)}
    if not location:
        return members
    return _fields(members.get(location[0]), location[1:])


def _explain(kind: type[BaseModel], problem: ErrorDetails) -> str:
    location = [str(part) for part in problem["loc"]]
    key = ".".join(location)
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"Unknown key {key}. {suggest(location[-1], _fields(kind, location[:-1]))}"
    if problem["type"] == "missing":
        return f"{key} is not set. Add it to the config, or pass {key}=..."
    message = problem["msg"].removeprefix("Value error, ")
    if isinstance(problem["input"], dict):
        return f"{key}: {message}." if key else f"{message}."
    return f"{key} is {problem['input']!r:.80}: {message}."
