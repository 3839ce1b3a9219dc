"""The sampler's weights: where each Hugging Face tensor goes, in memory that can be given back."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from archspan.bridge.state_dict_adapter import Stored
from archspan.errors import RunError, some

ALIGNMENT = 256  # bytes

Loader = Callable[[Tensor], object]  # takes the whole tensor


class Weights:
    """All lie in one storage, which is emptied in place, so that every layer's tensors stay valid."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.storage = torch.empty(0, dtype=torch.uint8, device=device).untyped_storage()
        self.nbytes = 0
        # Each parameter with its offset and shape, until it has them.
        self.placed: list[tuple[Tensor, int, tuple[int, ...]]] = []
        self.wanted: dict[str, Stored] = {}
        self.loaders: dict[str, list[Loader]] = defaultdict(list)
        self.on_release: list[Callable[[], None]] = []
        self.is_loaded = False

    def new(self, shape: Iterable[int], dtype: torch.dtype) -> nn.Parameter:
        """It gets its shape, and zeros, at the first load."""
        shape = tuple(shape)
        parameter = nn.Parameter(torch.empty(0, dtype=dtype, device=self.device), requires_grad=False)
        self.placed.append((parameter, self.nbytes // dtype.itemsize, shape))
        self.nbytes += math.ceil(math.prod(shape) * dtype.itemsize / ALIGNMENT) * ALIGNMENT
        return parameter

    def expect(self, name: str, like: Tensor, loader: Loader | None = None) -> None:
        """Every rank is sent every tensor, also one of which it keeps nothing."""
        self.wanted[name] = Stored(tuple(like.shape), like.dtype)
        if loader:
            self.loaders[name].append(loader)

    def whole(self, name: str, like: Tensor) -> nn.Parameter:
        parameter = self.new(like.shape, like.dtype)
        self.expect(name, like, parameter.copy_)
        return parameter

    @torch.no_grad()
    def load(self, stream: Iterable[tuple[str, Tensor]]) -> None:
        self.is_loaded = False
        if self.storage.nbytes() < self.nbytes:
            self.storage.resize_(self.nbytes)
            torch.empty(0, dtype=torch.uint8, device=self.device).set_(self.storage).zero_()
        while self.placed:
            parameter, offset, shape = self.placed.pop()
            parameter.set_(self.storage, offset, shape, torch.empty(shape, device="meta").stride())
        missing = set(self.wanted)
        for name, tensor in stream:
            for loader in self.loaders[name]:
                loader(tensor)
            missing.discard(name)
        if missing:
            raise RunError(f"The sampler was sent no weights for {some(sorted(missing))}.")
        self.is_loaded = True

    def release(self) -> None:
        self.is_loaded = False
        self.storage.resize_(0)
        for release in self.on_release:
            release()
