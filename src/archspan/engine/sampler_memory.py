"""What the built-in sampler holds on a rank, from the config alone."""

from math import prod

import torch

from archspan.bridge.architecture import Architecture

FEWEST_SLOTS = 3  # for recurrent states, with which a sequence can run


def weight_bytes(architecture: Architecture, dtype: torch.dtype, tp: int = 1) -> float:
    """Every rank keeps the whole embedding and vision tower."""
    whole_names = {architecture.embedding}
    for weight in architecture.weights:
        if weight.key.startswith(("vision.", "embedding.")):
            whole_names.update(rows.name for rows in weight.rows)
    whole = sum(prod(shape) for name, shape in architecture.shapes.items() if name in whole_names)
    return (whole + (architecture.parameters - whole) / tp) * dtype.itemsize


def cache_bytes_per_token(architecture: Architecture, dtype: torch.dtype, tp: int = 1) -> int:
    return sum(layer.mixer.cached_per_token(tp) for layer in architecture.blueprint.layers) * dtype.itemsize


def least_state_bytes(architecture: Architecture, tp: int = 1) -> int:
    """Of recurrent layers."""
    return FEWEST_SLOTS * sum(layer.mixer.state_bytes(tp) for layer in architecture.blueprint.layers)
