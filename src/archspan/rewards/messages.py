"""What passes between a reward's process and its parent."""

import mmap
from typing import NamedTuple

from archspan.rewards.score import Score
from archspan.types import JsonObject

NO_CALL = 0  # calls are numbered from 1
NUMBER_BYTES = 8


class Setup(NamedTuple):
    specs: list[str]
    options: JsonObject
    concurrency: int


class Order(NamedTuple):
    number: int
    function: int
    episodes: int
    arguments: bytes  # pickled, so that one that cannot be read fails only its own call


class Cancel(NamedTuple):
    number: int


class Answer(NamedTuple):
    number: int
    scores: list[Score]


def shared_number(memory: mmap.mmap) -> memoryview:
    """The call whose code is running. It can be read even if the process is stuck or dead."""
    return memoryview(memory).cast("q")
