"""A user's state as JSON, and back. What JSON would change, such as a tuple or a number as a key, is tagged."""

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy

from archspan.types import JsonValue

TAG = "$type"
DEFAULTS = {kind.__name__: kind for kind in (int, float, bool, str, list, dict, set)}  # of a defaultdict


def to_json(value: object) -> JsonValue:
    """A copy, which later changes do not reach. Raises TypeError for what it cannot hold."""
    match value:
        case numpy.bool_() | numpy.integer() | numpy.floating():
            return value.item()
        case None | str() | int() | float():
            return value
        case list():
            return [to_json(item) for item in value]
        case Counter() | OrderedDict():
            return {
                TAG: "Counter" if isinstance(value, Counter) else "OrderedDict",
                "items": to_json(dict(value)),
            }
        case defaultdict():
            for name, kind in DEFAULTS.items():
                if value.default_factory is kind:
                    return {TAG: "defaultdict", "items": to_json(dict(value)), "default": name}
            raise TypeError(
                f"it holds a defaultdict whose default is none of {', '.join(DEFAULTS)}. Give a dict"
            )
        case dict() if TAG not in value and all(isinstance(key, str) for key in value):
            return {key: to_json(item) for key, item in value.items()}
        case dict():
            return {TAG: "dict", "items": [[to_json(key), to_json(item)] for key, item in value.items()]}
        case tuple():
            return {TAG: "tuple", "items": to_json(list(value))}
        case set():
            return {TAG: "set", "items": to_json(list(value))}
        case deque():
            return {TAG: "deque", "items": to_json(list(value)), "maxlen": value.maxlen}
        case numpy.ndarray() if value.dtype.kind in "biuf":
            items = value.ravel().tolist()
            return {TAG: "array", "items": items, "dtype": value.dtype.name, "shape": list(value.shape)}
    raise TypeError(
        f"it holds a {type(value).__name__}, which JSON cannot. Use numbers, text, lists, dicts and NumPy arrays"
    )


def from_json(value: JsonValue) -> Any:
    match value:
        case list():
            return [from_json(item) for item in value]
        case {"$type": "dict", "items": items}:
            return {from_json(key): from_json(item) for key, item in items}
        case {"$type": "Counter", "items": items}:
            return Counter(from_json(items))
        case {"$type": "OrderedDict", "items": items}:
            return OrderedDict(from_json(items))
        case {"$type": "defaultdict", "items": items, "default": name}:
            return defaultdict(DEFAULTS[name], from_json(items))
        case {"$type": "tuple", "items": items}:
            return tuple(map(from_json, items))
        case {"$type": "set", "items": items}:
            return set(map(from_json, items))
        case {"$type": "deque", "items": items, "maxlen": maxlen}:
            return deque(map(from_json, items), maxlen)
        case {"$type": "array", "items": items, "dtype": dtype, "shape": shape}:
            return numpy.array(items, dtype).reshape(shape)
        case dict():
            return {key: from_json(item) for key, item in value.items()}
    return value
