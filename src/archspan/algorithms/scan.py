"""Recurrences from an episode's end to its start, with no loop over tokens and no padding."""

from collections.abc import Callable

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from archspan.algorithms.ragged import Ragged, as_ragged, gather, selects_only_tokens
from archspan.algorithms.segments import Block, Segments

TILE = 32


def over_trained_tokens(function: Callable[..., NDArray], mask: Tensor, *columns: Tensor) -> Tensor:
    """Apply `function(lengths, *columns)` to whole episodes in one row, with their masked tokens taken out.

    `mask`, the columns and the result are [episodes, tokens]. The result is multiplied by the mask.
    """
    if isinstance(mask, Ragged) and selects_only_tokens(mask):
        segments = mask.segments
    else:
        segments = Segments(torch.full([len(mask)], mask.shape[1]))
    ragged_mask = as_ragged(mask, segments)
    ragged_columns = [as_ragged(column, segments) for column in columns]

    def compute(block: Block) -> Tensor:
        weights = ragged_mask.read(block).double().numpy()
        is_trained = weights > 0
        trained = [column.read(block).double().numpy()[is_trained] for column in ragged_columns]
        result = numpy.zeros(len(weights))
        result[is_trained] = function(block.reduce(numpy.add, is_trained), *trained)
        return torch.from_numpy(result * weights)

    dtype = torch.promote_types(columns[0].dtype, mask.dtype)
    tokens = gather(segments, dtype, compute)
    if ragged_mask is not mask:
        return tokens.view(segments.shape)
    return Ragged.holding(segments, torch.zeros(len(mask), 1, dtype=dtype), tokens)


def following(lengths: NDArray, values: NDArray) -> NDArray:
    """For each token, the value at the next one of its episode, or 0 at the last."""
    shifted = numpy.roll(values, -1)
    shifted[lengths.cumsum()[lengths > 0] - 1] = 0
    return shifted


def suffix_sums(lengths: NDArray, values: NDArray, discount: float) -> NDArray:
    """`sums[t] = values[t] + discount * sums[t + 1]`, within each episode.

    Episodes are cut into tiles, and one matmul gives the sums within every tile. What a tile gets from the later
    ones is the same recurrence over the tiles' first sums. Nothing is subtracted, so zeros stay exact.
    """
    lengths = lengths[lengths > 0]
    tile_counts = numpy.ceil(lengths / TILE).astype(numpy.int64)
    tile_lengths = numpy.full(tile_counts.sum(), TILE)
    tile_lengths[tile_counts.cumsum() - 1] = lengths - TILE * (tile_counts - 1)
    offsets = numpy.arange(TILE)
    is_token = offsets < tile_lengths[:, None]
    tiles = numpy.zeros(is_token.shape)
    tiles[is_token] = values

    powers = float(discount) ** numpy.arange(TILE + 1)
    sums = tiles @ numpy.tril(powers[abs(offsets[:, None] - offsets)])
    if len(tiles) > len(lengths):
        from_tile_starts = suffix_sums(tile_counts, sums[:, 0], powers[TILE])
        sums += following(tile_counts, from_tile_starts)[:, None] * powers[TILE - offsets]
    return sums[is_token]
