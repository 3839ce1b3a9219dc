"""Passes packs of different lengths between pipeline stages."""

from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.distributed import ProcessGroup

from archspan.megatron import compat


class KnownShapes(compat.P2PCommunicator):
    """Every stage has the packs, so it knows what it is about to receive.

    Megatron would send each shape ahead of its tensor, which can deadlock its interleaved schedule.
    """

    def __init__(self, group: ProcessGroup, config: compat.TransformerConfig, lengths: Sequence[int]) -> None:
        super().__init__(group, config)
        chunks = config.virtual_pipeline_model_parallel_size or 1
        schedule = compat.get_schedule_table(len(lengths), chunks, group.size())
        sequence_ranks = config.tensor_model_parallel_size * config.context_parallel_size

        def incoming_shapes(is_edge: bool) -> Iterator[list[int]]:
            """In either direction, the chunk at the model's edge comes first, and receives nothing."""
            for microbatch, chunk in schedule:
                if chunk > 0 or not is_edge:
                    yield [lengths[microbatch] // sequence_ranks, 1, config.hidden_size]

        self.activation_shapes = incoming_shapes(is_edge=group.rank() == 0)
        self.gradient_shapes = incoming_shapes(is_edge=group.rank() == group.size() - 1)

    def _communicate_shapes(
        self, to_next: Tensor | None, to_previous: Tensor | None, from_previous: bool, from_next: bool
    ) -> tuple[list[int] | None, list[int] | None]:
        activation_shape = next(self.activation_shapes) if from_previous else None
        gradient_shape = next(self.gradient_shapes) if from_next else None
        return activation_shape, gradient_shape
