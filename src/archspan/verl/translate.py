"""verl's overrides become a config of ours, with verl's defaults and meanings."""

from collections.abc import Sequence

from archspan.config.load import validate
from archspan.config.schema import Config, SftConfig
from archspan.errors import UserError, suggest
from archspan.types import JsonObject
from archspan.verl import keys
from archspan.verl.command_line import parse
from archspan.verl.differences import differences
from archspan.verl.entry_points import entry_point
from archspan.verl.given import Given, Native
from archspan.verl.patterns import Hint, Kept, Only, Same, spellings


def translate(arguments: Sequence[str]) -> tuple[Config | SftConfig, list[str]]:
    """Also gives notes for the user, on what does not run as it was written."""
    module, values = parse(arguments)
    entry = entry_point(module, values)
    given = entry.read(values)
    _refuse(given)
    for required in ("data.train_files", "~.model.path"):
        if not given[required]:
            raise UserError(f"{given.name(required)} is not set.")

    native = _defaults(entry.kind) | _one_to_one(given.defaults | given.values)
    for part in entry.parts:
        native |= part(given)
    for key, value in values.items():
        if key.startswith("archspan."):  # these win over all that is translated
            native[key.removeprefix("archspan.")] = value
    config = validate(entry.kind, _nested(native))
    return config, list(dict.fromkeys([*given.notes, *differences(config), *_unused(given)]))


def _defaults(kind: type[Config | SftConfig]) -> Native:
    return {
        row.native: row.default
        for row in keys.TRANSLATED
        if isinstance(row, Same)
        and row.default is not None
        and row.native.partition(".")[0] in kind.model_fields
    }


def _one_to_one(values: JsonObject) -> Native:
    return {
        _native_key(key, row): value
        for key, value in values.items()
        if isinstance(row := keys.find(key), Same) and value is not None
    }


def _native_key(key: str, row: Same) -> str:
    """A `*` in our name stands for what the pattern's own `*` matched, or else for the key's last word."""
    for name in spellings(row.pattern):
        stem = name.removesuffix("*")
        if name.endswith("*") and key.startswith(stem):
            return row.native.replace("*", key.removeprefix(stem))
    return row.native.replace("*", key.rpartition(".")[2])


def _refuse(given: Given) -> None:
    problems = []
    for key, value in given.values.items():
        row, name = keys.find(key), given.written.get(key, key)
        if row is None:
            hint = suggest(name, [known for row in keys.TRANSLATED for known in spellings(row.pattern)])
            if not hint.endswith("?"):  # nothing is close, and the list of all is too long
                hint = ""
            problems.append(f"{name} has no translation, and might change the result. {hint}")
        elif isinstance(row, Only) and value not in row.allowed:
            problems.append(f"{name}={value} is not supported: {row.reason}.")
    if problems:
        raise UserError("\n".join([*problems, "docs/from-verl.md lists every key."]))


def _unused(given: Given) -> list[str]:
    notes, without_effect = [], []
    for key, value in given.values.items():
        row, name = keys.find(key), given.written.get(key, key)
        if isinstance(row, Kept) and value not in row.agreeing:
            notes.append(f"{name}={value} is not applied: {row.ours}.")
        elif isinstance(row, Hint):
            without_effect.append(name)
    if without_effect:
        notes.append(f"These have no effect here: {', '.join(without_effect)}")
    return notes


def _nested(native: Native) -> JsonObject:
    root: JsonObject = {}
    for key, value in native.items():
        *parents, name = key.split(".")
        section = root
        for parent in parents:
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                raise UserError(f"{key}: {parent} is a value, not a section.")
        section[name] = value
    return root
