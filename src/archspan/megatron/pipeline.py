"""Passes packs of different lengths between pipeline stages."""

from collections.abc import Sequence
from typing import Any

from archspan.megatron import compat


class KnownShapes(compat.P2PCommunicator):
    """Every stage has the packs, so it knows what it is about to receive.

    Megatron would send each shape ahead of its tensor, which can deadlock its interleaved schedule.
    """

    def __init__(self, group: Any, config: Any, lengths: Sequence[int]) -> None:
        super().__init__(group, config)
        chunks = config.virtual_pipeline_model_parallel_size or 1
        table = compat.get_schedule_table(len(lengths), chunks, group.size())
        ranks = config.tensor_model_parallel_size * config.context_parallel_size

        def incoming(is_edge: bool) -> Any:
            """In either direction, the chunk at the model's edge comes first, and receives nothing."""
            return (
                [lengths[pack] // ranks, 1, config.hidden_size]
                for pack, chunk in table
                if chunk or not is_edge
            )

        self.activations, self.gradients = (
            incoming(group.rank() == 0),
            incoming(group.rank() == group.size() - 1),
        )

    def _communicate_shapes(
        self, to_next: Any, to_previous: Any, from_previous: bool, from_next: bool
    ) -> Any:
        return next(self.activations) if from_previous else None, next(self.gradients) if from_next else None
