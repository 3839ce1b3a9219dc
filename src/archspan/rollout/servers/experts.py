"""From the experts that a server says it chose, for every layer, to routes."""

from dataclasses import dataclass
from typing import Self

import numpy

from archspan.batch.routes import routes_dtype
from archspan.bridge.architecture import Architecture
from archspan.errors import UserError
from archspan.modeling.kinds.mlp import MixtureOfExperts


@dataclass(frozen=True)
class ExpertLayers:
    is_sparse: tuple[bool, ...]  # for each of the model's layers
    experts: int
    chosen: int

    @classmethod
    def of(cls, architecture: Architecture) -> Self:
        blueprint = architecture.blueprint
        for layer in blueprint.layers:
            if isinstance(layer.mlp, MixtureOfExperts):
                return cls(tuple(blueprint.sparse), layer.mlp.experts, layer.mlp.chosen)
        raise UserError(
            f"rollout.router_replay needs experts, and {architecture.name} has none. Set it to false."
        )

    def choices(self, sent: numpy.ndarray) -> numpy.ndarray:
        """Without the dense layers. Raises ValueError if `sent` does not fit this model, or holds no choice."""
        row = (len(self.is_sparse), self.chosen)
        if sent.ndim > 1 and sent.shape[1:] != row:
            raise ValueError(f"a token has {sent.shape[1:]} layers and choices, and the model has {row}")
        # Sorted, since a prompt is shared in training only as far as its routes are equal.
        choices = numpy.sort(sent.reshape(-1, *row)[:, list(self.is_sparse)])
        # Where a server has recorded nothing, it sends zeros or -1.
        has_repeats = (choices[..., 1:] == choices[..., :-1]).any(-1)
        is_unknown = has_repeats | (choices[..., 0] < 0) | (choices[..., -1] >= self.experts)
        if len(choices) and is_unknown.all():
            raise ValueError("it has recorded no choice, so its kernel for the experts does not report them")
        choices = choices.astype(routes_dtype(self.experts), order="C")
        choices[is_unknown] = numpy.iinfo(choices.dtype).max
        return choices
