"""Chooses each step's tokens: one for every decoding sequence, and beside them chunks of prompts."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from archspan.batch.episode import PlacedImage
from archspan.errors import RunError
from archspan.rollout.sampler.blocks import BlockManager, Key
from archspan.rollout.sampler.sequence import Sequence
from archspan.rollout.sampler.settings import Limits


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    stop: int

    @property
    def images(self) -> list[PlacedImage]:
        """Those that start in it."""
        return [image for image in self.sequence.images if self.start <= image.start < self.stop]

    @property
    def is_last(self) -> bool:
        return self.stop == self.sequence.length


@dataclass(frozen=True)
class Step:
    decoding: list[Sequence]
    chunks: list[Chunk]
    copies: list[tuple[int, int]]  # of blocks, from and to, which come first
    state_copies: list[tuple[int, int]]  # the same of recurrent states' slots
    repeats: int  # without chunks, each sequence may draw several tokens

    @property
    def drawing(self) -> list[Sequence]:
        return self.decoding + [chunk.sequence for chunk in self.chunks if chunk.is_last]


class Scheduler:
    def __init__(
        self,
        blocks: BlockManager,
        limits: Limits,
        before_release: Callable[[list[Sequence]], None] = lambda sequences: None,
    ) -> None:
        """`before_release` is shown sequences that are about to lose their blocks."""
        self.blocks, self.limits, self.before_release = blocks, limits, before_release
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # in the order of admission
        self.preemptions = 0

    def schedule(self) -> Step:
        has_preempted = self._make_room_to_decode()
        chunks: list[Chunk] = []
        for sequence in self.running:
            if not sequence.is_decoding and (chunk := self._next_chunk(sequence, sequence.computed, chunks)):
                chunks.append(chunk)
        if not has_preempted:
            self._admit(chunks)
        # A group's sequences are neighbours, so that attention can read their prompt once.
        decoding = sorted(
            (sequence for sequence in self.running if sequence.is_decoding),
            key=lambda sequence: (sequence.request.group, sequence.number),
        )
        repeats = 1 if chunks else self._reserve_repeats(decoding)
        return Step(decoding, chunks, self.blocks.take_copies(), self.blocks.take_state_copies(), repeats)

    def _make_room_to_decode(self) -> bool:
        """The sequences that came last give theirs up, and wait at the front. Says whether any did."""
        before, index = self.preemptions, 0
        while index < len(self.running):
            sequence = self.running[index]
            if self.blocks.lacking(sequence, sequence.length) <= self.blocks.free:
                self.blocks.grow(sequence, sequence.length)
                index += 1
            else:
                self._require_room_alone(sequence)
                self.preemptions += 1
                self.before_release(self.running[-1:])
                self.blocks.release(self.running[-1])
                self.waiting.appendleft(self.running.pop())
        return self.preemptions > before

    def _require_room_alone(self, sequence: Sequence) -> None:
        if self.blocks.blocks_for(sequence.length) > self.blocks.capacity:
            raise RunError(
                f"An episode of row {sequence.request.prompt.row} has reached {sequence.length:,} tokens, and the "
                f"sampler's whole cache holds {self.blocks.capacity * self.blocks.block_size:,}. Raise "
                "rollout.cache_gib, or make room for it with rollout.tp or engine.offload."
            )

    def _next_chunk(self, sequence: Sequence, start: int, chunks: list[Chunk]) -> Chunk | None:
        """None if it must wait for another step. Images are never cut, and a step has one at most."""
        room = self.limits.chunk_tokens - sum(chunk.stop - chunk.start for chunk in chunks)
        pause = min((stop for stop in sequence.pauses if stop > start), default=sequence.length)
        chunk = Chunk(sequence, start, min(pause, start + room))
        if images := chunk.images:
            if any(other.images for other in chunks):
                return None
            stop = images[1].start if len(images) > 1 else max(chunk.stop, images[0].stop)
            return chunk._replace(stop=stop)
        return chunk if room > 0 else None

    def _admit(self, chunks: list[Chunk]) -> None:
        """In order, while there is room. One whose next tokens are being computed for another takes them next step."""
        blocks, deferred = self.blocks, list[Sequence]()
        claimed: set[Key] = {blocks.look_up(chunk.sequence).work for chunk in chunks}
        while self.waiting and len(self.running) + len(deferred) < self.limits.sequences:
            sequence = self.waiting[0]
            self._require_room_alone(sequence)
            hit = blocks.look_up(sequence)
            needs_chunk = hit.tokens < max(sequence.length - 1, sequence.images_stop)
            if needs_chunk and hit.work in claimed:
                deferred.append(self.waiting.popleft())
                continue
            # With a spare block for each that runs, it is not put back at once.
            if blocks.needed(sequence, hit) + len(self.running) > blocks.free:
                break
            sequence.pauses = blocks.pauses(sequence, hit)
            if needs_chunk:
                chunk = self._next_chunk(sequence, hit.tokens, chunks)
                if chunk is None:
                    break
                chunks.append(chunk)
                claimed.add(hit.work)
            blocks.admit(sequence, hit)
            self.running.append(self.waiting.popleft())
        self.waiting.extendleft(reversed(deferred))

    def _reserve_repeats(self, decoding: list[Sequence]) -> int:
        repeats = min(
            self.limits.decode_steps, max(sequence.max_length - sequence.length for sequence in decoding)
        )
        if repeats == 1:
            return 1
        lacking = [self.blocks.lacking(sequence, sequence.length + repeats - 1) for sequence in decoding]
        if sum(lacking) > self.blocks.free:
            return 1
        for sequence, count in zip(decoding, lacking, strict=True):
            if count:
                self.blocks.grow(sequence, sequence.length + repeats - 1)
        return repeats

    def finish(
        self,
        step: Step,
        ids: list[list[int]],
        logprobs: list[list[float]],
        kept_ids: numpy.ndarray | None = None,
    ) -> list[Sequence]:
        """Take what was drawn for each of `step.drawing`, and give the sequences that have ended."""
        for chunk in step.chunks:
            chunk.sequence.computed = chunk.stop
            self.blocks.publish(chunk.sequence)
        drawing = step.drawing
        for row, sequence in enumerate(drawing):
            sequence.extend(ids[row], logprobs[row], None if kept_ids is None else kept_ids[row])
        ended = [sequence for sequence in drawing if sequence.is_finished]
        if ended:
            self.before_release(ended)
            for sequence in ended:
                self.blocks.release(sequence)
            self.running = [sequence for sequence in self.running if not sequence.is_finished]
        return ended
