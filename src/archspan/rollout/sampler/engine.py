"""The sampler's front: requests join at any step, and leave as they end."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from archspan.engine.sampler_memory import FEWEST_SLOTS
from archspan.errors import RunError, UserError
from archspan.rollout.request import Completion, Request
from archspan.rollout.sampler.blocks import BlockManager
from archspan.rollout.sampler.model import SamplingModel
from archspan.rollout.sampler.runner import ModelRunner
from archspan.rollout.sampler.scheduler import Scheduler
from archspan.rollout.sampler.sequence import Sequence
from archspan.rollout.sampler.settings import LIMITS, SamplerSettings
from archspan.rollout.sampler.states import StateManager, most_running

GIB = 2**30
CPU_CACHE_BYTES = GIB  # of which only what is written takes memory
WORKSPACE_BYTES = 4 * GIB  # left free on a GPU, for a step's activations, logits and graphs
FREE_BLOCKS = 2**18  # where no layer keeps keys, and blocks only name prefixes


def gpu_cache_bytes(free: int) -> int:
    return max(free // 2, free - WORKSPACE_BYTES)


class Computed(NamedTuple):
    """Tokens of one sequence that went through the model, and how many of them through the head."""

    start: int
    stop: int
    outputs: int


class Sampler:
    def __init__(self, model: SamplingModel, settings: SamplerSettings | None = None) -> None:
        self.model, self.settings = model, settings or SamplerSettings()
        if self.settings.router_replay and not model.experts:
            raise UserError(
                f"rollout.router_replay needs experts that the sampler knows, and {type(model.model).__name__} has "
                "none. Set it to false."
            )
        self.limits = self.settings.limits or LIMITS[model.device.type]
        self.version = 0  # of the weights, for the completions
        self.numbers = itertools.count()
        self.arrivals: deque[Sequence] = deque()  # until there is a cache for them
        self.runner: ModelRunner | None = None
        self.scheduler: Scheduler | None = None
        self.cache_blocks: int | None = None
        self.cache_states: int | None = None
        self.computed: list[Computed] = []

    def load_weights(self, stream: Iterable[tuple[str, Tensor]]) -> None:
        """Nothing that was computed with the old ones is used again."""
        self.drop_cache()
        self.model.weights.load(stream)

    def release(self) -> None:
        """Give back the cache and the weights. Unfinished sequences go on once there are weights again."""
        self.drop_cache()
        self.model.weights.release()

    def drop_cache(self) -> None:
        if self.scheduler and self.runner:
            self.runner.read_routes(self.scheduler.running)
            for sequence in (*self.scheduler.running, *self.scheduler.waiting):
                sequence.forget_cache()
                self.arrivals.append(sequence)
            self.runner.cache.release()
        self.scheduler = None

    @property
    def is_busy(self) -> bool:
        return bool(self.arrivals or (self.scheduler and (self.scheduler.running or self.scheduler.waiting)))

    def add(self, request: Request) -> int:
        """Gives the number under which `step` will give its completion."""
        prompt, vision = request.prompt, self.model.vision
        if request.sampling.with_routes and not self.settings.router_replay:
            raise ValueError("This sampler was built without router_replay, so it keeps no routes.")
        if prompt.has_images and vision is None:
            raise UserError("Images were given to a text model.")
        images = prompt.placed_images(vision.placeholder) if vision else ()
        sequence = Sequence(next(self.numbers), request, images)
        if vision and images and vision.position_axes > 1:
            positions = sequence.prompt_positions = vision.positions(prompt).numpy()
            sequence.position_offset = int(positions.max()) + 1 - sequence.length
        (self.scheduler.waiting if self.scheduler else self.arrivals).append(sequence)
        return sequence.number

    @torch.no_grad()
    def step(self) -> list[tuple[int, Completion]]:
        """Draw a token or a few for every running sequence, and give what has ended."""
        scheduler = self.scheduler or self._start()
        assert self.runner is not None
        step = scheduler.schedule()
        self.computed += [Computed(chunk.start, chunk.stop, int(chunk.is_last)) for chunk in step.chunks]
        for chunk in step.chunks:
            if chunk.is_last and chunk.sequence.drawn:  # it goes on after losing its cache
                chunk.sequence.counted += 1
        for sequence in step.drawing:
            sequence.note_version(self.version)
        ended = scheduler.finish(step, *self.runner.run(step))
        for sequence in ended:
            self._count_decoded(sequence)
        return [(sequence.number, sequence.completion()) for sequence in ended]

    def _count_decoded(self, sequence: Sequence) -> None:
        tokens, stop = sequence.drawn - sequence.counted, sequence.length - 1
        self.computed.append(Computed(stop - tokens, stop, tokens))
        sequence.counted = sequence.drawn

    def count_unfinished(self) -> None:
        """Report what has been decoded so far. Otherwise that waits until a sequence ends."""
        if self.scheduler:
            for sequence in (*self.scheduler.running, *self.scheduler.waiting):
                if sequence.drawn > sequence.counted:
                    self._count_decoded(sequence)

    def take_computed(self) -> list[Computed]:
        computed, self.computed = self.computed, []
        return computed

    def generate(self, requests: Iterable[Request]) -> Iterator[list[tuple[int, Completion]]]:
        """After each step, what has ended, with its request's index. Earlier requests stand still meanwhile."""
        if self.is_busy:
            self.drop_cache()
        earlier, self.arrivals = self.arrivals, deque()
        try:
            indices = {self.add(request): index for index, request in enumerate(requests)}
            while self.is_busy:
                yield [(indices[number], completion) for number, completion in self.step()]
        finally:
            (self.scheduler.waiting if self.scheduler else self.arrivals).extendleft(reversed(earlier))

    def _start(self) -> Scheduler:
        if not self.model.weights.is_loaded:
            raise RunError("The sampler has no weights.")
        runner = self.runner = self.runner or ModelRunner(self.model, self.settings, self.limits.block_size)
        cache, budget = runner.cache, self._budget()
        states = self._affordable_states(budget, cache.block_bytes, cache.state_bytes) if cache.kept else 0
        cache.allocate(
            self._affordable_blocks(budget - states * cache.state_bytes, cache.block_bytes), states
        )
        limits = self.limits if runner.runs_ahead else replace(self.limits, decode_steps=1)
        if cache.kept:
            limits = replace(limits, sequences=min(limits.sequences, most_running(cache.state_count)))
            blocks: BlockManager = StateManager(cache.blocks, limits.block_size, cache.state_count)
        else:
            blocks = BlockManager(cache.blocks, limits.block_size)
        self.scheduler = Scheduler(blocks, limits, runner.read_routes)
        self.scheduler.waiting, self.arrivals = self.arrivals, deque()
        return self.scheduler

    def _budget(self) -> int:
        if self.settings.cache_gib:
            return int(self.settings.cache_gib * GIB)
        if self.model.device.type == "cpu":
            return CPU_CACHE_BYTES
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
        return gpu_cache_bytes(free)

    @property
    def _blocks_per_sequence(self) -> int | None:
        """At most, if that is known."""
        if not self.settings.max_tokens:
            return None
        return (self.settings.max_tokens + self.limits.decode_steps) // self.limits.block_size + 2

    def _affordable_states(self, budget: int, block_bytes: int, state_bytes: int) -> int:
        """Half of the budget, which whatever the lengths runs at least half as many as the best split would.

        More if sequences are too short to fill the other half, and less if the longest would not fit in it.
        """
        states = budget // 2 // state_bytes
        if self._blocks_per_sequence:
            longest = self._blocks_per_sequence * block_bytes
            states = max(states, budget // (state_bytes + longest))
            states = min(states, (budget - longest) // state_bytes)
        states = max(FEWEST_SLOTS, min(states, 1 + 2 * self.limits.sequences))
        self.cache_states = self.model.parallel.least(min(states, self.cache_states or states))
        return self.cache_states

    def _affordable_blocks(self, budget: int, block_bytes: int) -> int:
        """No more than last time, so that on a GPU the cache tends to come back where the graphs know it."""
        blocks = max(2, budget // block_bytes) if block_bytes else FREE_BLOCKS
        if self._blocks_per_sequence:
            blocks = min(blocks, 1 + self.limits.sequences * self._blocks_per_sequence)
        self.cache_blocks = self.model.parallel.least(min(blocks, self.cache_blocks or blocks))
        return self.cache_blocks
