"""Tells whether a folder holds this run or another."""

import json
from collections.abc import Iterator

from archspan.types import JsonObject

# These say how a config was written or what a call returns, and nothing about the model.
INCIDENTAL = {
    "transformers_version",
    "dtype",
    "torch_dtype",
    "use_cache",
    "return_dict",
    "output_attentions",
    "output_hidden_states",
    "initializer_range",
    "id2label",
    "label2id",
}


def meaning_of(config: JsonObject) -> JsonObject:
    """Of a model's config as transformers has read it, with its defaults filled in and old keys renamed."""
    return {
        key: meaning_of(value) if isinstance(value, dict) else value
        for key, value in json.loads(json.dumps(config)).items()
        if key not in INCIDENTAL and not key.startswith("_")
    }


def differences(earlier: JsonObject, now: JsonObject, prefix: str = "") -> Iterator[str]:
    """A key that only one has comes from another release, ours or transformers', and is no difference."""
    keys = earlier.keys() & now.keys()
    if ".rope_parameters." in prefix:  # no defaults are filled in here, so an added key is the user's
        keys = earlier.keys() | now.keys()
    for key in sorted(keys):
        old, new = earlier.get(key), now.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from differences(old, new, f"{prefix}{key}.")
        elif old != new:
            yield prefix + key
