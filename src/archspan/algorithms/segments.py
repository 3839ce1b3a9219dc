"""Where each episode lies in a flat tensor of all episodes' tokens."""

from dataclasses import dataclass
from itertools import pairwise

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

# Work goes a block at a time, so that its temporaries are small and stay in the CPU's cache.
BLOCK_TOKENS = 1 << 16


@dataclass(frozen=True)
class Block:
    """Whole episodes that follow one another."""

    episodes: slice
    tokens: slice
    lengths: NDArray[numpy.int64]
    starts: NDArray[numpy.int64]  # within the block

    def repeat(self, per_episode: Tensor) -> Tensor:
        """From a value for each episode of the batch, one for each token of the block."""
        episodes = numpy.arange(self.episodes.start, self.episodes.stop)
        return per_episode.index_select(0, torch.from_numpy(episodes.repeat(self.lengths)))

    def positions(self) -> NDArray[numpy.int64]:
        """Each token's index within its episode."""
        return numpy.arange(self.lengths.sum()) - self.starts.repeat(self.lengths)

    def reduce(self, operation: numpy.ufunc, values: NDArray) -> NDArray:
        """From a value for each token of the block, one for each of its episodes."""
        return operation.reduceat(values, self.starts)


class Segments:
    def __init__(self, lengths: Tensor) -> None:
        if len(lengths) == 0 or lengths.min() < 1:
            raise ValueError("A batch needs an episode, and every episode needs a token.")
        self.lengths = lengths.long()
        self.starts = self.lengths.cumsum(0) - self.lengths
        self.tokens = int(self.lengths.sum())
        self.shape = torch.Size([len(lengths), int(lengths.max())])  # if it were padded
        self.padding_lengths = self.shape[1] - self.lengths
        _, first_episodes = numpy.unique(self.starts.numpy() // BLOCK_TOKENS, return_index=True)
        bounds = [*first_episodes.tolist(), len(lengths)]
        self.blocks = [self._block(slice(first, end)) for first, end in pairwise(bounds)]

    def _block(self, episodes: slice) -> Block:
        lengths, starts = self.lengths[episodes].numpy(), self.starts[episodes].numpy()
        tokens = slice(int(starts[0]), int(starts[-1] + lengths[-1]))
        return Block(episodes, tokens, lengths, starts - starts[0])

    def is_token(self, block: Block) -> Tensor:
        """[the block's episodes, the batch's longest]: false at padding."""
        return torch.arange(self.shape[1]) < self.lengths[block.episodes, None]
