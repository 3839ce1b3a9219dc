"""What a rank's routers know of the tokens that they hold."""

from functools import cached_property

import numpy
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from archspan.device import to_device
from archspan.megatron.view import PackView


class RoutedTokens:
    """It lives in the view, so a recomputed layer finds its own micro-batch's, however many are in flight."""

    def __init__(self, view: PackView, tp: ProcessGroup) -> None:
        self.pack, self.device = view.pack, view.device
        self.held = view.held.chunk(tp.size())[tp.rank()].numpy()

    def replayed(self, layer: int) -> tuple[Tensor, Tensor]:
        """The sampler's experts as [tokens, chosen], and whether it told them, as [tokens]."""
        routes = self.pack.routes
        assert routes is not None
        choices = to_device(torch.from_numpy(routes[self.held, layer].astype(numpy.int32)), self.device)
        return choices.long(), (choices != numpy.iinfo(routes.dtype).max).any(1)

    @cached_property
    def repeats(self) -> Tensor:
        """[tokens]: how many of the episodes' tokens each stands for. Filler stands for none."""
        places = numpy.concatenate([numpy.empty(0, numpy.int64), *self.pack.places])
        repeats = numpy.bincount(places, minlength=len(self.pack.tokens))
        return to_device(torch.from_numpy(repeats[self.held]), self.device)

    @cached_property
    def shares(self) -> Tensor:
        """[episodes, tokens]: each token's weight in a mean over the episode."""
        shares = numpy.zeros((len(self.pack.places), len(self.held)), numpy.float32)
        for row, places in zip(shares, self.pack.places, strict=True):
            row[:] = numpy.bincount(places, minlength=len(self.pack.tokens))[self.held] / max(1, len(places))
        return to_device(torch.from_numpy(shares), self.device)
