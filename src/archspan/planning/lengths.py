"""A batch, by its lengths alone."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Group:
    """A prompt and its responses. Lengths are in tokens."""

    prompt: int
    responses: tuple[int, ...]
    image_tokens: int = 0  # of the prompt's, from one image

    @property
    def tokens(self) -> int:
        return self.prompt + sum(self.responses)


class Batch:
    """The groups of all replicas in one pass. A sample of them can stand for `repeats` times as many."""

    def __init__(self, groups: Sequence[Group], repeats: float = 1.0) -> None:
        self.groups, self.repeats = tuple(groups), repeats
