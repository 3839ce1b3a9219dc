"""A decoding row on the built-in sampler, with random weights, default settings and the GPU to itself."""

import math
from collections.abc import Iterable, Iterator

import numpy
import torch
from torch import Tensor

from archspan.batch.episode import Prompt
from archspan.bridge.architecture import Architecture
from archspan.engine import sampler_memory
from archspan.errors import RunError
from archspan.gpu_check.benchmark import DTYPE
from archspan.gpu_check.configs import architecture_of
from archspan.gpu_check.rows import DecodingRow
from archspan.rollout.request import Request, Sampling
from archspan.rollout.sampler import Sampler, SamplerSettings, SamplingModel
from archspan.rollout.sampler.sequence import Sequence

HEADROOM = 192  # tokens that a row may draw while later ones are prefilled, and while it is timed


def random_weights(model: SamplingModel) -> Iterator[tuple[str, Tensor]]:
    for name, like in model.wanted().items():
        tensor = torch.empty(like.shape, dtype=like.dtype, device=model.device)
        yield name, tensor.normal_(mean=1.0 if tensor.dim() == 1 else 0.0, std=0.02)


def build_sampler(architecture: Architecture, settings: SamplerSettings | None = None) -> Sampler:
    return Sampler(SamplingModel(architecture.skeleton, None, DTYPE), settings)


def run_to_the_end(sampler: Sampler, requests: Iterable[Request]) -> None:
    for _ in sampler.generate(requests):
        pass


def warm_up(sampler: Sampler) -> None:
    """Compiles, checks the fast forms, and makes the sampler size its cache."""
    run_to_the_end(sampler, [Request(Prompt([first, 2, 3]), Sampling(), 2) for first in (0, 1)])


def is_prefilling(sampler: Sampler) -> bool:
    """Whether the next step has a part of a prompt to compute."""
    scheduler = sampler.scheduler
    return not scheduler or bool(scheduler.waiting) or not all(row.is_decoding for row in scheduler.running)


def uses_graphs(sampler: Sampler) -> bool:
    graphs = sampler.runner.graphs if sampler.runner else None
    return graphs is not None and graphs.recordings > 0 and not graphs.has_failed


def describe_graphs(sampler: Sampler) -> str:
    return "with CUDA graphs" if uses_graphs(sampler) else "WITHOUT CUDA graphs"


class DecodingBenchmark:
    def __init__(self, row: DecodingRow, settings: SamplerSettings | None = None) -> None:
        self.row, self.settings, self.architecture = row, settings, architecture_of(row.config)
        self.bytes_per_token = sampler_memory.cache_bytes_per_token(self.architecture, DTYPE)

    @property
    def least_bytes(self) -> float:
        """Of the weights, and a cache for one group."""
        tokens = self.row.shared + self.row.group_size * (self.row.context - self.row.shared + HEADROOM)
        return sampler_memory.weight_bytes(self.architecture, DTYPE) + tokens * self.bytes_per_token

    def start(self) -> None:
        self.sampler = build_sampler(self.architecture, self.settings)
        self.sampler.load_weights(random_weights(self.sampler.model))
        warm_up(self.sampler)
        self.rows = min(self.row.rows or self.sampler.limits.sequences, self._rows_that_fit())

    def _rows_that_fit(self) -> int:
        row, size = self.row, self.sampler.limits.block_size
        assert self.sampler.scheduler is not None
        shared_blocks = row.shared // size
        own_blocks = math.ceil((row.context + HEADROOM) / size) - shared_blocks
        groups = self.sampler.scheduler.blocks.capacity // (shared_blocks + row.group_size * own_blocks)
        return groups * row.group_size

    def prefill(self) -> None:
        row, rng = self.row, numpy.random.default_rng(0)
        words = row.config["vocab_size"]
        for group in range(self.rows // row.group_size):
            shared = rng.integers(words, size=row.shared)
            for member in range(row.group_size):
                ids = numpy.concatenate([shared, rng.integers(words, size=row.context - row.shared)])
                # With room to spare, so that no row ends.
                self.sampler.add(
                    Request(Prompt(ids), Sampling(), 2 * HEADROOM, seed=(group, member), group=(group,))
                )
        while is_prefilling(self.sampler):
            self.sampler.step()

    @property
    def running(self) -> list[Sequence]:
        return self.sampler.scheduler.running if self.sampler.scheduler else []

    def decode(self) -> int:
        """One call of the sampler. Gives the number of tokens that each row has drawn in it."""
        before = sum(sequence.length for sequence in self.running)
        self.sampler.step()
        if len(self.running) != self.rows:
            raise RunError(f"Only {len(self.running)} of {self.rows} rows are decoding.")
        return (sum(sequence.length for sequence in self.running) - before) // self.rows

    def cache_bytes_to_read(self) -> int:
        """In the next decoding step. A group's shared prompt counts once."""
        repeated = (self.rows - self.rows // self.row.group_size) * self.row.shared
        return (sum(sequence.length for sequence in self.running) - repeated) * self.bytes_per_token

    def expert_bytes_to_read(self) -> float:
        """Of the experts that can be expected to have a token, if each is as likely as the next."""
        config = self.row.config
        if "num_experts" not in config:
            return 0.0
        unused = (1 - config["num_experts_per_tok"] / config["num_experts"]) ** self.rows
        return (1 - unused) * self._expert_bytes()

    def weight_bytes_to_read(self) -> float:
        architecture = self.architecture
        whole = sampler_memory.weight_bytes(architecture, DTYPE)
        if not architecture.head_is_embedding:
            whole -= math.prod(architecture.shapes[architecture.embedding]) * DTYPE.itemsize
        return whole - self._expert_bytes() + self.expert_bytes_to_read()

    def _expert_bytes(self) -> int:
        shapes = self.architecture.shapes
        return sum(math.prod(shape) for name, shape in shapes.items() if ".experts." in name) * DTYPE.itemsize
