"""Rows from Arrow's batches, with the values that were put into them."""

import json
from collections.abc import Callable, Iterable, Iterator

import pyarrow

from archspan.data.rows import CHOSEN, REJECTED, TEMPLATE_COLUMNS
from archspan.errors import UserError
from archspan.types import JsonObject, JsonValue

Restore = Callable[[JsonValue], JsonValue]
LISTS = (pyarrow.ListArray, pyarrow.LargeListArray, pyarrow.FixedSizeListArray)


def arrow_rows(batches: Iterable[pyarrow.RecordBatch], key: str) -> Iterator[JsonObject]:
    for_template = [key, *TEMPLATE_COLUMNS]
    if key == CHOSEN:
        for_template += ["prompt", REJECTED]
    for batch in batches:
        rows = batch.to_pylist()
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if restore := _restorer(column, for_template=name in for_template):
                for row in rows:
                    if row[name] is not None:
                        row[name] = restore(row[name])
        yield from rows


def _restorer(array: pyarrow.Array, for_template: bool) -> Restore | None:
    """What undoes Arrow's changes to a value of this array that is not null. None if it made none."""
    if isinstance(array, pyarrow.ExtensionArray):
        return _from_json if array.type.extension_name == "arrow.json" else None
    if isinstance(array, pyarrow.StructArray):
        return _struct_restorer(array, for_template)
    if isinstance(array, pyarrow.MapArray):
        restore_value = _restorer(array.items, for_template)
        return lambda pairs: {name: _apply(restore_value, value) for name, value in pairs}
    if isinstance(array, LISTS) and (restore_item := _restorer(array.values, for_template)):
        return lambda items: [_apply(restore_item, item) for item in items]
    return None


def _struct_restorer(array: pyarrow.StructArray, for_template: bool) -> Restore | None:
    """A struct has the keys of all rows, with null for those that a row did not have."""
    padded: list[str] = []
    nested: dict[str, Restore] = {}
    for index, field in enumerate(array.type):
        values = array.field(index)
        # A key that has no other value in the file is there because it was written as null.
        is_written_null = pyarrow.types.is_null(field.type) and not for_template
        if values.null_count and not is_written_null:
            padded.append(field.name)
        if restore_field := _restorer(values, for_template):
            nested[field.name] = restore_field

    def restore(struct: JsonObject) -> JsonObject:
        for name in padded:
            if struct[name] is None:
                del struct[name]
        for name, restore_field in nested.items():
            if struct.get(name) is not None:
                struct[name] = restore_field(struct[name])
        return struct

    return restore if padded or nested else None


def _apply(restore: Restore | None, value: JsonValue) -> JsonValue:
    return value if restore is None or value is None else restore(value)


def _from_json(text: str) -> JsonValue:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"a value of the JSON type is {text!r:.60}, which is not JSON ({error}).") from None
