"""The records that flow through a step. All that has an entry for each token is a numpy array."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, overload

import numpy
from numpy.typing import ArrayLike, NDArray

from archspan.batch.size import PREFIX_LENGTHS, Size, hash_bytes, hash_prefixes
from archspan.errors import UserError
from archspan.types import JsonObject

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

Ids = NDArray[numpy.int32]


class ArrayField[T: numpy.generic]:
    """A dataclass field that is given a list or an array, and holds an array of one dtype."""

    def __init__(self, dtype: type[T], optional: bool = False) -> None:
        self.dtype, self.optional = dtype, optional

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, instance: None, owner: type) -> tuple[()]: ...

    @overload
    def __get__(self, instance: object, owner: type) -> NDArray[T]: ...

    def __get__(self, instance: object, owner: type) -> NDArray[T] | tuple[()]:
        if instance is not None:
            return vars(instance)[self.name]
        if self.optional:  # `dataclass` is asking for the default
            return ()
        raise AttributeError(self.name)

    def __set__(self, instance: object, values: ArrayLike) -> None:
        vars(instance)[self.name] = numpy.ascontiguousarray(values, dtype=self.dtype)


class PlacedImage(NamedTuple):
    """What the vision tower takes in one call, and where its tokens lie. All of a row's own images are one."""

    start: int
    content: Prompt  # the ids from its first placeholder to its last, and the tower's inputs
    key: int  # a hash of those
    thumbnail: bytes = b""  # a JPEG, for the run folder

    @property
    def stop(self) -> int:
        return self.start + len(self.content.ids)

    def moved(self, offset: int) -> PlacedImage:
        return self._replace(start=self.start + offset)


@dataclass(eq=False)
class Prompt:
    """A data row, encoded once, or a later turn's context. To change it, use `replace`.

    The episodes of a group share one Prompt.
    """

    ids: ArrayField[numpy.int32] = ArrayField(numpy.int32)
    images: dict[str, Tensor] = field(default_factory=dict)  # the row's own, from the model's processor
    row: int = 0
    messages: list[JsonObject] = field(default_factory=list)
    task: JsonObject = field(default_factory=dict)  # what the reward function is told about the row
    template_kwargs: JsonObject = field(default_factory=dict)
    pictures: list[Image] = field(default_factory=list)  # all images as decoded, for those who need them so
    # The ids with one mark for each image, at least up to the last image.
    unexpanded: ArrayField[numpy.int32] = ArrayField(numpy.int32, optional=True)
    added_by_images: int = 0
    later_images: tuple[PlacedImage, ...] = ()  # in order; in a rewritten chat, the row's are among them

    @property
    def has_images(self) -> bool:
        return bool(self.images or self.later_images)

    def model_inputs(self) -> Prompt:
        """Without what only agents, rewards and servers read."""
        return Prompt(self.ids, self.images, self.row, later_images=self.later_images)

    def followed_by(self, ids: Ids) -> Prompt:
        return replace(self, ids=numpy.concatenate([self.ids, ids]))

    def joined(self, piece: Prompt) -> Prompt:
        """Followed by what comes after a turn, with any images in it."""
        if not piece.later_images:
            return self.followed_by(piece.ids)
        return replace(
            self.followed_by(piece.ids),
            pictures=self.pictures + piece.pictures,
            unexpanded=self.ids_with_marks() + piece.ids_with_marks(),
            added_by_images=self.added_by_images + piece.added_by_images,
            later_images=self.later_images + piece.later_images_from(0, len(self.ids)),
        )

    def later_images_from(self, start: int, first: int) -> tuple[PlacedImage, ...]:
        """Those in `ids[start:]`, placed as if these ids began at `first`."""
        return tuple(image.moved(first - start) for image in self.later_images if image.start >= start)

    def shared_with(self, other: Prompt) -> int:
        """How many tokens two contexts of one row start with. Equal ids with other pixels are other tokens."""
        shared = common_length(self.ids, other.ids)
        differing = self._later_keys(other) ^ other._later_keys(self)
        return min([shared, *(start for start, _ in differing)])

    def _later_keys(self, other: Prompt) -> set[tuple[int, int]]:
        """Without the row's images, where a rewritten chat has them as `other` does."""
        return {
            (image.start, image.key)
            for image in self.later_images
            if image.content.images is not other.images
        }

    def placed_images(self, placeholder: int) -> tuple[PlacedImage, ...]:
        """The row's, and then the later ones."""
        if not self.images:
            return self.later_images
        before_later = self.ids[: self.later_images[0].start if self.later_images else None]
        found = numpy.flatnonzero(before_later == placeholder)
        if len(found) == 0:
            raise UserError(f"Row {self.row}: it has images, and no image tokens.")
        content = Prompt(self.ids[found[0] : found[-1] + 1], self.images, self.row)
        key = _hash_with_array([self.images_hash], content.ids)
        return PlacedImage(int(found[0]), content, key), *self.later_images

    def ids_with_marks(self) -> list[int]:
        """For a server, which expands the images itself."""
        return self.unexpanded.tolist() + self.ids[len(self.unexpanded) + self.added_by_images :].tolist()

    @property
    def image_hashes(self) -> list[int]:
        """Of the row's images, and of each later one."""
        return [self.images_hash, *(image.key for image in self.later_images)]

    @cached_property
    def images_hash(self) -> int:
        parts: list[bytes | memoryview] = []
        for name, tensor in sorted(self.images.items()):
            parts.append(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            parts.append(tensor.cpu().float().contiguous().numpy().data)
        return hash_bytes(*parts)

    @cached_property
    def content_hash(self) -> int:
        return _hash_with_array(self.image_hashes, self.ids)

    @cached_property
    def prefix_hashes(self) -> tuple[int, ...]:
        """None with images, where equal ids need not be equal tokens."""
        return () if self.has_images else hash_prefixes(self.ids)


def _hash_with_array(hashes: list[int], array: numpy.ndarray) -> int:
    return hash_bytes(*(value.to_bytes(8, signed=True) for value in hashes), array.data)


class Branch(NamedTuple):
    """A place where the response does not go on from the token before."""

    start: int  # an index in response_ids
    parent: int  # the token that it follows, as an index in prompt.ids + response_ids; -1 for none


@dataclass(eq=False)
class Episode:
    """One response to a prompt, and what the model and the loss need of it.

    With branches it holds several sequences, as when an agent rewrites its context. `response_ids` is then all
    runs, one after the other, and a rewritten context's new tokens are among them, outside the loss.
    """

    prompt: Prompt
    response_ids: ArrayField[numpy.int32] = ArrayField(numpy.int32)
    # Where the loss applies; everywhere, if not given.
    response_mask: ArrayField[numpy.bool_] = ArrayField(numpy.bool_, optional=True)
    # In a recorded chat, the prompt runs on past the last image, over this many tokens of the response.
    overlap: int = 0
    branches: tuple[Branch, ...] = ()
    # Columns that the loss can read, such as advantages. The first axis of each is the response's.
    per_token: dict[str, numpy.ndarray] = field(default_factory=dict)
    # Each run of sampled tokens under one version of the weights: its first index in the response, and that version.
    versions: tuple[tuple[int, int], ...] = ()
    images: tuple[PlacedImage, ...] = ()  # those among response_ids, in order; they are outside the loss
    # The sampler's experts, as [prompt tokens + response tokens, expert layers, chosen] of uint8 or uint16.
    # A token that it never computed, such as the last, has the dtype's largest value.
    routes: numpy.ndarray | None = None

    def __post_init__(self) -> None:
        length = len(self.response_ids)
        if len(self.response_mask) == 0:
            self.response_mask = numpy.ones(length, dtype=bool)
        self.per_token = {name: numpy.asarray(column) for name, column in self.per_token.items()}
        for name, column in {"response_mask": self.response_mask, **self.per_token}.items():
            if column.shape[:1] != (length,):
                raise ValueError(
                    f"{name} has the shape {column.shape}, and the response has {length} tokens."
                )
        tokens = len(self.prompt.ids) + length
        if self.routes is not None and (self.routes.ndim != 3 or len(self.routes) != tokens):
            raise ValueError(
                f"routes has the shape {self.routes.shape}, and the episode has {tokens} tokens."
            )
        self.branches = tuple(Branch(int(start), int(parent)) for start, parent in self.branches)
        self._check_branches()
        self._check_images()

    @property
    def has_images(self) -> bool:
        return bool(self.images) or self.prompt.has_images

    def _check_images(self) -> None:
        previous_stop = self.overlap
        for image in self.images:
            span = slice(image.start, image.stop)
            if image.start < previous_stop or not numpy.array_equal(
                self.response_ids[span], image.content.ids
            ):
                raise ValueError(f"The response does not hold an image's tokens at {image.start}.")
            if self.response_mask[span].any():
                raise ValueError(f"The image at {image.start} was not sampled, so its mask must be 0.")
            previous_stop = image.stop

    def placed_images(self, of_prompt: Sequence[PlacedImage]) -> list[PlacedImage]:
        """The prompt's and then its own, placed in prompt + response. A sequence has all of one, or none of it."""
        prompt_tokens = len(self.prompt.ids)
        images = [*of_prompt, *(image.moved(prompt_tokens - self.overlap) for image in self.images)]
        for branch in self.branches:
            cuts = (branch.parent + 1, prompt_tokens + branch.start)
            if any(image.start < cut < image.stop for image in images for cut in cuts):
                raise UserError(f"Row {self.prompt.row}: {branch} cuts an image. Branch before or after it.")
        return images

    def _check_branches(self) -> None:
        if self.branches and self.overlap:
            raise ValueError("An episode whose prompt overlaps its response cannot have branches.")
        previous_start = -1
        for branch in self.branches:
            if not previous_start < branch.start < len(self.response_ids):
                raise ValueError(f"{branch} must start inside the response, and after the branch before it.")
            if not -1 <= branch.parent < len(self.prompt.ids) + branch.start:
                raise ValueError(f"{branch} must follow an earlier token, or have the parent -1.")
            if branch.parent == -1 and self.response_mask[branch.start]:
                raise ValueError(f"Nothing predicts the first token of {branch}, so its mask must be 0.")
            previous_start = branch.start

    def longest_sequence(self) -> int:
        prompt_tokens = len(self.prompt.ids)
        # For each run: where it starts in prompt + response, and how many tokens its sequence has before it.
        starts, contexts = [0], [0]
        for branch in self.branches:
            context = 0
            if branch.parent >= 0:
                run = bisect_right(starts, branch.parent) - 1
                context = contexts[run] + branch.parent + 1 - starts[run]
            starts.append(prompt_tokens + branch.start)
            contexts.append(context)
        stops = [*starts[1:], prompt_tokens + max(0, len(self.response_ids) - self.overlap)]
        return max(
            context + stop - start for context, start, stop in zip(contexts, starts, stops, strict=True)
        )

    def size(self) -> Size:
        prompt_hash, prefix_hashes = self.prompt.content_hash, self.prompt.prefix_hashes
        if self.routes is not None:  # equal ids that went to other experts are not shared
            routes = numpy.ascontiguousarray(self.routes[: len(self.prompt.ids)])
            prompt_hash = _hash_with_array([prompt_hash], routes)
            prefix_hashes = tuple(
                _hash_with_array([of_ids], routes[:length])
                for of_ids, length in zip(prefix_hashes, PREFIX_LENGTHS, strict=False)
            )
        return Size(
            response_tokens=len(self.response_ids),
            trained_tokens=int(numpy.count_nonzero(self.response_mask)),
            prompt_tokens=len(self.prompt.ids),
            longest_sequence=self.longest_sequence(),
            prompt_hash=prompt_hash,
            prefix_hashes=prefix_hashes,
        )


def common_length(first: Ids, second: Ids) -> int:
    """How many ids both start with."""
    length = min(len(first), len(second))
    differences = numpy.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
