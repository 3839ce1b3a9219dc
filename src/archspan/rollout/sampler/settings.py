"""What a sampler is told, and the sizes that suit each kind of device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    block_size: int
    sequences: int  # that run at once
    chunk_tokens: int  # of prompts in one step
    decode_steps: int  # between two looks at the tokens. A sequence that ends among them wastes the rest.


LIMITS = {
    "cpu": Limits(block_size=16, sequences=256, chunk_tokens=2048, decode_steps=1),
    "cuda": Limits(block_size=64, sequences=512, chunk_tokens=8192, decode_steps=8),
}


@dataclass(frozen=True)
class SamplerSettings:
    cache_gib: float | None = None
    max_tokens: int | None = None  # of any sequence, if known. It bounds the cache.
    cuda_graphs: bool = True
    spare_ids: tuple[int, ...] = ()  # they have an embedding but no token, and are never drawn
    limits: Limits | None = None  # by default the device's
    router_replay: bool = False  # whether the cache keeps each token's experts, for requests that ask
