"""What the planner knows of an episode: a few lengths, and hashes that show what prompts have in common."""

import hashlib
from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

# A shared run of fewer tokens saves less than the attention call that it would add, so the packer repeats it.
MIN_SHARED = 64
# Where a prompt is hashed: after 128, 192, 256, 384, ... tokens.
PREFIX_LENGTHS = tuple(factor * MIN_SHARED * 2**power for power in range(16) for factor in (2, 3))


@dataclass(frozen=True, slots=True)
class Size:
    response_tokens: int
    trained_tokens: int
    prompt_tokens: int
    longest_sequence: int
    prompt_hash: int  # of the ids and the images; the same in every process
    prefix_hashes: tuple[int, ...] = ()  # one for each of PREFIX_LENGTHS that the prompt reaches


def shared_tokens(first: Size, second: Size) -> int:
    """How many of the two prompts' tokens a pack is certain to hold only once."""
    if first.prompt_hash == second.prompt_hash:
        return first.prompt_tokens
    shared = 0
    for length, left, right in zip(PREFIX_LENGTHS, first.prefix_hashes, second.prefix_hashes, strict=False):
        if left != right:
            break
        shared = length - MIN_SHARED  # the packer may repeat a short run at the end of what is shared
    return shared


def hash_bytes(*parts: bytes | memoryview) -> int:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], signed=True)


def hash_prefixes(ids: NDArray[numpy.int32]) -> tuple[int, ...]:
    return tuple(hash_bytes(ids[:length].data) for length in PREFIX_LENGTHS if length <= len(ids))
