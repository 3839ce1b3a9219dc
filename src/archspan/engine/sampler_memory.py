"""What the built-in sampler holds on a rank, from the config alone."""

from math import prod
from weakref import WeakKeyDictionary

import torch

from archspan.bridge.architecture import Architecture

FEWEST_SLOTS = 3  # for recurrent states, with which a sequence can run

_parameters: WeakKeyDictionary[Architecture, tuple[int, int]] = WeakKeyDictionary()


def weight_bytes(architecture: Architecture, dtype: torch.dtype, tp: int = 1) -> float:
    if architecture not in _parameters:
        _parameters[architecture] = _whole_and_split(architecture)
    whole, split = _parameters[architecture]
    return (whole + split / tp) * dtype.itemsize


def _whole_and_split(architecture: Architecture) -> tuple[int, int]:
    """Every rank keeps the whole embedding and vision tower."""
    whole_names = {architecture.embedding}
    for weight in architecture.weights:
        if weight.key.startswith(("vision.", "embedding.")):
            whole_names.update(rows.name for rows in weight.rows)
    whole = sum(prod(shape) for name, shape in architecture.shapes.items() if name in whole_names)
    return whole, architecture.parameters - whole


def cache_bytes_per_token(architecture: Architecture, dtype: torch.dtype, tp: int = 1) -> int:
    return sum(layer.mixer.cached_per_token(tp) for layer in architecture.blueprint.layers) * dtype.itemsize


def least_state_bytes(architecture: Architecture, tp: int = 1) -> int:
    """Of recurrent layers."""
    return FEWEST_SLOTS * sum(layer.mixer.state_bytes(tp) for layer in architecture.blueprint.layers)
