"""The scheduler and the block manager, over a cache that remembers what each slot was computed from."""

import random
from collections import Counter
from dataclasses import replace

import numpy
import pytest
import torch

from archspan.batch.episode import PlacedImage, Prompt
from archspan.engine.sampler_memory import FEWEST_SLOTS
from archspan.rollout.request import Request, Sampling
from archspan.rollout.sampler.blocks import PADDING_BLOCK, BlockManager
from archspan.rollout.sampler.scheduler import Scheduler
from archspan.rollout.sampler.sequence import Sequence
from archspan.rollout.sampler.settings import Limits
from archspan.rollout.sampler.states import ZERO_SLOT, StateManager, most_running

STOP, IMAGE = 0, 3


def meaning(sequence, ids, index):
    """All that a token's keys depend on."""
    shown = [(image.start, int(image.content.images["pixels"])) for image in sequence.images]
    return [pair for pair in shown if pair[0] <= index], tuple(ids[: index + 1])


def with_image(prompt, rng):
    """One of few, which all have the same ids."""
    content = Prompt([IMAGE] * rng.choice([1, 6]), {"pixels": torch.tensor(rng.randrange(2))})
    return prompt.joined(Prompt(content.ids, later_images=(PlacedImage(0, content, content.content_hash),)))


class Machine:
    def __init__(self, rng):
        self.rng, self.size = rng, rng.choice([2, 4, 5])
        self.limits = Limits(self.size, rng.randint(2, 8), rng.randint(1, 12), rng.choice([1, 3]))
        self.blocks = BlockManager(60 // self.size + rng.randint(3, 12), self.size)
        self.scheduler, self.cache = Scheduler(self.blocks, self.limits), {}
        self.hits = 0

    def slot(self, sequence, index):
        return sequence.blocks[index // self.size], index % self.size

    def write(self, sequence, ids, index):
        block, offset = self.slot(sequence, index)
        assert block != PADDING_BLOCK and self.blocks.users[block] == 1, "a shared block is written"
        self.cache[block, offset] = meaning(sequence, ids, index)

    def read(self, sequence, ids, stop):
        for index in range(stop):
            assert self.cache[self.slot(sequence, index)] == meaning(sequence, ids, index), (
                "a stale block is read"
            )

    def step(self):
        step = self.scheduler.schedule()
        assert step.decoding or step.chunks
        assert sum(len(chunk.images) for chunk in step.chunks) <= 1
        before = dict(self.cache)
        for source, target in step.copies:
            self.cache |= {(target, offset): before.get((source, offset)) for offset in range(self.size)}
        texts = {sequence: sequence.ids.tolist() for sequence in self.scheduler.running}
        for chunk in step.chunks:
            for image in chunk.sequence.images:
                assert not any(image.start < edge < image.stop for edge in chunk[1:]), "an image is cut"
            for index in range(chunk.start, chunk.stop):
                self.write(chunk.sequence, texts[chunk.sequence], index)
        drawn = [self.rng.choices([STOP, 1, 2], [1, 8, 2], k=step.repeats) for _ in step.drawing]
        for repeat in range(step.repeats):
            for sequence in step.decoding:
                self.write(sequence, texts[sequence], sequence.length - 1 + repeat)
            for sequence, ids in zip(step.decoding, drawn, strict=False):
                self.read(sequence, texts[sequence], sequence.length + repeat)
                texts[sequence].append(ids[repeat])
        for chunk in step.chunks:
            self.read(chunk.sequence, texts[chunk.sequence], chunk.stop)
        self.advance_states(step, drawn)
        ended = self.scheduler.finish(step, drawn, [[0.0] * step.repeats] * len(drawn))
        self.check_accounts()
        return ended

    def advance_states(self, step, drawn):
        assert not step.state_copies

    def check_accounts(self):
        blocks = self.blocks
        assert blocks.users == Counter(
            block for sequence in self.scheduler.running for block in sequence.blocks
        )
        assert sorted([*blocks.users, *blocks.empty, *blocks.idle]) == list(range(1, blocks.capacity + 1))
        assert not any(sequence.blocks for sequence in self.scheduler.waiting)
        for table in (blocks.by_ids, blocks.by_start):
            assert all(blocks.contents[content.block] is content for content in table.values())


class RecurrentMachine(Machine):
    """A slot remembers all that its state has seen."""

    def __init__(self, rng):
        super().__init__(rng)
        self.slots = rng.randint(FEWEST_SLOTS, 14)
        self.limits = replace(self.limits, sequences=most_running(self.slots))
        self.blocks = StateManager(self.blocks.capacity + 1, self.size, self.slots)
        self.scheduler, self.states = Scheduler(self.blocks, self.limits), {ZERO_SLOT: None}

    def advance(self, sequence, ids, start, stop):
        expected = meaning(sequence, ids, start - 1) if start else None
        assert self.states[sequence.state] == expected, "a state does not match its blocks"
        self.states[sequence.state] = meaning(sequence, ids, stop - 1)

    def advance_states(self, step, drawn):
        self.states |= {target: self.states[source] for source, target in step.state_copies}
        for chunk in step.chunks:
            self.advance(chunk.sequence, chunk.sequence.ids.tolist(), chunk.start, chunk.stop)
        for sequence, ids in zip(step.decoding, drawn, strict=False):
            count = min([*ids, STOP].index(STOP) + 1, len(ids), sequence.max_length - sequence.length)
            self.advance(
                sequence, [*sequence.ids.tolist(), *ids], sequence.computed, sequence.computed + count
            )

    def check_accounts(self):
        super().check_accounts()
        blocks, running = self.blocks, [sequence.state for sequence in self.scheduler.running]
        assert sorted([*running, *blocks.empty_slots, *blocks.snapshots]) == list(range(1, self.slots))
        assert sorted([*blocks.prompt_slots, *blocks.response_slots]) == sorted(blocks.snapshots)
        indexed = {
            slot: (name, ids) for name, slots in blocks.slots_after.items() for ids, slot in slots.items()
        }
        assert indexed == {slot: snapshot.key for slot, snapshot in blocks.snapshots.items()}


@pytest.mark.parametrize("kind", [Machine, RecurrentMachine])
@pytest.mark.parametrize("seed", range(40))
def test_no_block_is_leaked_written_while_shared_or_read_stale(seed, kind):
    """Few distinct ids, so that prefixes meet by chance; turns go on from what has ended."""
    rng = random.Random(seed)
    machine, prompts, added, ended = kind(rng), [], 0, []
    for _ in range(150):
        if rng.random() < 0.35:
            if prompts and rng.random() < 0.6:
                prompt = rng.choice(prompts)
            else:
                prompt = Prompt(rng.choices([1, 2], [9, 1], k=rng.choice([2, rng.randint(1, 20)])))
            while rng.random() < 0.3 and len(prompt.ids) < 22:
                prompt = with_image(prompt, rng).followed_by([1] * rng.randint(0, 2))
            request = Request(
                prompt, Sampling(stop_ids=frozenset([STOP])), rng.randint(1, 25), group=(id(prompt),)
            )
            machine.scheduler.waiting.append(Sequence(added, request, prompt.later_images))
            prompts.append(prompt)
            added += 1
        if machine.scheduler.waiting or machine.scheduler.running:
            for sequence in machine.step():
                ended.append(sequence)
                if sequence.length < 30:
                    prompts.append(sequence.request.prompt.followed_by([*sequence.completion().ids, 2]))
    while machine.scheduler.waiting or machine.scheduler.running:
        ended += machine.step()
    assert sorted(sequence.number for sequence in ended) == list(range(added))
    assert machine.blocks.free == machine.blocks.capacity
    for sequence in ended:
        ids = sequence.completion().ids
        assert STOP not in ids[:-1] and (ids[-1] == STOP or len(ids) == sequence.request.max_new_tokens)


def chunked_tokens(scheduler, requests):
    scheduler.waiting.extend(Sequence(number, request) for number, request in enumerate(requests))
    chunked = 0
    while scheduler.waiting or scheduler.running:
        step = scheduler.schedule()
        chunked += sum(chunk.stop - chunk.start for chunk in step.chunks)
        scheduler.finish(step, *[numpy.ones((len(step.drawing), 1), dtype=int).tolist()] * 2)
    return chunked


def groups(prompts, size):
    return [Request(prompt, Sampling(), 2 + member) for prompt in prompts for member in range(size)]


def with_states(slots, chunk_tokens=1000):
    return Scheduler(StateManager(400, 4, slots), Limits(4, most_running(slots), chunk_tokens, 1))


PROMPTS = [Prompt([*range(100, 120), *range(10 * n, 10 * n + 7)]) for n in range(5)]


def test_a_group_and_a_system_prompt_are_computed_once():
    scheduler = Scheduler(BlockManager(200, 4), Limits(4, 64, 1000, 1))
    assert chunked_tokens(scheduler, groups(PROMPTS[:3], 4)) == 20 + 3 * 7


@pytest.mark.parametrize("slots", [33, 64])
def test_with_states_a_group_is_computed_once_and_a_system_prompt_twice(slots):
    """The second prompt shows where they part. Each prompt's last token is decoded."""
    assert chunked_tokens(with_states(slots), groups(PROMPTS, 8)) == 2 * 20 + 5 * 6


@pytest.mark.parametrize("slots", [3, 5, 64])
def test_a_group_is_forked_also_if_it_is_larger_than_the_sampler_or_than_a_chunk(slots):
    assert chunked_tokens(with_states(slots, chunk_tokens=7), groups(PROMPTS[:1], 12)) == 26


def test_prompts_that_part_within_their_last_block_each_keep_their_snapshot():
    prompts = [Prompt([5, last, 9]) for last in range(3)]
    assert chunked_tokens(with_states(64), groups(prompts, 4)) == 3 * 2


def test_a_next_turn_goes_on_from_the_state_where_the_last_ended():
    scheduler, prompt = with_states(3), PROMPTS[0]
    chunked_tokens(scheduler, [Request(prompt, Sampling(), 9)])
    for _ in range(3):
        prompt = prompt.followed_by([*[1] * 9, 50, 51, 52])
        assert chunked_tokens(scheduler, [Request(prompt, Sampling(), 9)]) == 3
