"""A request while it is being answered."""

from dataclasses import dataclass, field
from typing import Literal

import numpy

from archspan.batch.episode import PlacedImage
from archspan.batch.routes import Routes
from archspan.rollout.request import Completion, Request


@dataclass(eq=False)
class Sequence:
    number: int  # in the order of arrival
    request: Request
    images: tuple[PlacedImage, ...] = ()  # each is computed in one step
    blocks: list[int] = field(default_factory=list)  # its block table
    # The block manager's name for each full block, with all that comes before it.
    prefixes: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose state is in the cache
    state: int = 0  # its slot for recurrent layers' states, which have seen exactly those tokens
    pauses: tuple[int, ...] = ()  # lengths at which a chunk must end, so that the state there can be kept
    counted: int = 1  # drawn tokens whose work has been reported. The first comes with the prompt's.
    is_stopped: bool = False
    routes: Routes | None = None  # those that have been read from the cache

    def __post_init__(self) -> None:
        self.prompt_length = self.length = len(self.request.prompt.ids)
        self.max_length = self.prompt_length + self.request.max_new_tokens
        self._ids = self.request.prompt.ids  # until more room is needed
        self._logprobs: list[float] = []
        self._kept_ids: list[numpy.ndarray] = []
        self._versions: list[tuple[int, int]] = []
        self._generator = numpy.random.Generator(numpy.random.PCG64(self.request.seed))
        self._uniforms = numpy.zeros(0)
        # Where positions have several axes: the prompt's, and how far later ones are from their index.
        self.prompt_positions: numpy.ndarray | None = None
        self.position_offset = 0
        self.images_stop = self.images[-1].stop if self.images else 0
        self._image_keys = self._ids[: self.images_stop].astype(numpy.int64)
        for image in self.images:
            self._image_keys[image.start : image.stop] = ~(image.key % 2**63)

    @property
    def ids(self) -> numpy.ndarray:
        return self._ids[: self.length]

    def keys(self, start: int, stop: int) -> numpy.ndarray:
        """Its ids, with a negative hash for an image's, since equal ids with other pixels are other tokens."""
        keys = self.ids[start:stop].astype(numpy.int64)
        if start < self.images_stop:
            keys[: self.images_stop - start] = self._image_keys[start:stop]
        return keys

    @property
    def drawn(self) -> int:
        return self.length - self.prompt_length

    @property
    def is_finished(self) -> bool:
        return self.is_stopped or self.length >= self.max_length

    @property
    def is_decoding(self) -> bool:
        """Whether only its last token is still to be computed, and that is no image's."""
        return self.computed == self.length - 1 and self.computed >= self.images_stop

    def last_cut(self, index: int) -> int:
        """`index`, or the start of the image that a cut there would part."""
        return next((image.start for image in self.images if image.start < index < image.stop), index)

    def can_be_cut_at(self, index: int) -> bool:
        return self.last_cut(index) == index

    def forget_cache(self) -> None:
        self.blocks, self.prefixes, self.computed, self.state, self.pauses = [], [], 0, 0, ()

    def uniforms(self, count: int) -> numpy.ndarray:
        """For its next tokens. Each depends only on the seed and the token's place in the response."""
        stop = self.drawn + count
        if stop > len(self._uniforms):
            self._uniforms = numpy.concatenate([self._uniforms, self._generator.random(stop + 64)])
        return self._uniforms[self.drawn : stop]

    def note_version(self, version: int) -> None:
        """Of the weights that draw its next tokens."""
        if not self._versions or self._versions[-1][1] != version:
            self._versions.append((self.drawn, version))

    def extend(self, ids: list[int], logprobs: list[float], kept_ids: numpy.ndarray | None = None) -> None:
        """Up to the first that ends it."""
        count, stop_ids = min(len(ids), self.max_length - self.length), self.request.sampling.stop_ids
        if not stop_ids.isdisjoint(ids[:count]):
            count = 1 + next(index for index, token in enumerate(ids) if token in stop_ids)
            self.is_stopped = True
        if self.length + count > len(self._ids):
            room = numpy.zeros(self.length + count + 64, dtype=numpy.int32)
            self._ids = numpy.concatenate([self.ids, room])
        self._ids[self.length : self.length + count] = ids[:count]
        self._logprobs += logprobs[:count]
        if kept_ids is not None and self.request.sampling.with_kept_ids:
            # A view would keep the whole batch's alive.
            self._kept_ids.append(kept_ids[:count, : self.request.sampling.top_k].astype(numpy.int32))
        self.length += count
        self.computed = self.length - 1

    def completion(self) -> Completion:
        ids = self.ids[self.prompt_length :].copy()
        kept_ids = numpy.concatenate(self._kept_ids) if self._kept_ids else None
        finish_reason: Literal["stop", "length"] = "stop" if self.is_stopped else "length"
        return Completion(ids, self._logprobs, finish_reason, tuple(self._versions), kept_ids, self.routes)
