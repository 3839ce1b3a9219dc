"""The block manager of a model with recurrent layers, whose sequences each have a slot for their state too.

A state cannot be cut back to an earlier token. So a prefix can be used again only up to a snapshot, which is kept
where a prompt ends, where a response ends, and where a prompt has been seen to part from an earlier one.
"""

from collections import OrderedDict
from dataclasses import dataclass

from archspan.rollout.sampler.blocks import BlockManager, Content, Hit, Key
from archspan.rollout.sampler.sequence import Sequence

ZERO_SLOT = 0  # belongs to nobody, and holds the state before any token


def most_running(slots: int) -> int:
    """A quarter is left to snapshots. Otherwise a full sampler would compute a prompt again for each sample."""
    return (slots - 1) * 3 // 4


@dataclass(frozen=True)
class _Snapshot:
    key: Key  # the name of its full blocks, and its further ids
    tokens: int
    block: int  # where those further ids lay when it was taken


class StateManager(BlockManager):
    def __init__(self, blocks: int, block_size: int, slots: int) -> None:
        """`slots` includes the zero slot. No more than `most_running(slots)` sequences may be admitted."""
        super().__init__(blocks, block_size)
        self.empty_slots = list(range(slots - 1, ZERO_SLOT, -1))
        self.snapshots: dict[int, _Snapshot] = {}  # by slot
        # Their slots, the first to be given away first. Kept apart, the many responses cannot push out all prompts.
        self.prompt_slots: OrderedDict[int, None] = OrderedDict()
        self.response_slots: OrderedDict[int, None] = OrderedDict()
        self.slots_after: dict[int, dict[bytes, int]] = {}  # of the snapshots, by the two parts of their keys
        self.state_sources: dict[int, int] = {}  # for each slot that is to be filled before the next step

    def look_up(self, sequence: Sequence) -> Hit:
        """The longest prefix of which there are both the blocks and the state."""
        cached = super().look_up(sequence)
        names = [self._before([]), *(content.prefix for content in cached.full)]
        hit = Hit([], None, 0, cached.work)
        for index in reversed(range(len(names))):
            if found := self._hit_after(sequence, cached, index, names[index]):
                hit = found
                break
        branch = len(cached.full) * self.block_size
        if branch > hit.tokens + self.block_size and sequence.can_be_cut_at(branch):
            return hit._replace(branch=branch, work=(names[-1], b""))
        return hit

    def _hit_after(self, sequence: Sequence, cached: Hit, index: int, name: int) -> Hit | None:
        """At the last snapshot in the block with this index, if there is one."""
        slots = self.slots_after.get(name)
        if not slots:
            return None
        own = self._block_ids(sequence, index, sequence.length - 1).tobytes()
        for ids in sorted(filter(own.startswith, slots), key=len, reverse=True):
            snapshot = self.snapshots[slots[ids]]
            partial = self._holder(snapshot, cached, index) if ids else None
            if (partial or not ids) and sequence.can_be_cut_at(snapshot.tokens):
                return Hit(cached.full[:index], partial, snapshot.tokens, cached.work, slots[ids])
        return None

    def _holder(self, snapshot: _Snapshot, cached: Hit, index: int) -> Content | None:
        """A block that still holds the ids after a snapshot's full blocks."""
        name, ids = snapshot.key
        matched = cached.full[index] if index < len(cached.full) else cached.partial
        for content in (matched, self.contents.get(snapshot.block)):
            if content and content.before == name and content.ids.tobytes().startswith(ids):
                return content
        return None

    def admit(self, sequence: Sequence, hit: Hit) -> None:
        super().admit(sequence, hit)
        if hit.state in self.prompt_slots:
            self.prompt_slots.move_to_end(hit.state)
        elif hit.state in self.response_slots:  # it has had its next turn
            self.response_slots.move_to_end(hit.state, last=False)
        sequence.state = self._copy_of(hit.state)

    def pauses(self, sequence: Sequence, hit: Hit) -> tuple[int, ...]:
        """A group's other sequences want the state before the prompt's last token, whose logits each needs."""
        prompt_end = 0 if sequence.drawn else sequence.length - 1
        return tuple(
            stop for stop in (hit.branch, prompt_end) if stop > hit.tokens and sequence.can_be_cut_at(stop)
        )

    def publish(self, sequence: Sequence) -> None:
        super().publish(sequence)
        if sequence.computed in sequence.pauses:
            self._keep(sequence, self._copy_of(sequence.state), self.prompt_slots)

    def release(self, sequence: Sequence) -> None:
        """Its slot becomes a snapshot."""
        sequence.pauses = ()
        self.publish(sequence)
        if sequence.computed:
            self._keep(sequence, sequence.state, self.response_slots)
        else:
            self.empty_slots.append(sequence.state)
        super().release(sequence)

    def _keep(self, sequence: Sequence, slot: int, queue: OrderedDict[int, None]) -> None:
        """As the snapshot of what it has published, in place of any earlier one, whose block may be gone."""
        name = self._before(sequence.prefixes)
        ids = self._block_ids(sequence, len(sequence.prefixes), sequence.computed).tobytes()
        if earlier := self.slots_after.get(name, {}).get(ids):
            queue = self.prompt_slots if earlier in self.prompt_slots else queue
            self._drop(earlier)
        block = sequence.blocks[(sequence.computed - 1) // self.block_size]
        self.snapshots[slot], queue[slot] = _Snapshot((name, ids), sequence.computed, block), None
        self.slots_after.setdefault(name, {})[ids] = slot

    def _drop(self, slot: int) -> None:
        name, ids = self.snapshots.pop(slot).key
        del self.slots_after[name][ids]
        if not self.slots_after[name]:
            del self.slots_after[name]
        self.prompt_slots.pop(slot, None)
        self.response_slots.pop(slot, None)
        self.empty_slots.append(slot)

    def _copy_of(self, source: int) -> int:
        """A slot, which is filled before the next step. All copies read before any writes."""
        if not self.empty_slots:
            larger = max(self.response_slots, self.prompt_slots, key=len)
            self._drop(next(iter(larger)))
        slot = self.empty_slots.pop()
        self.state_sources[slot] = self.state_sources.get(source, source)
        return slot

    def take_state_copies(self) -> list[tuple[int, int]]:
        sources, self.state_sources = self.state_sources, {}
        return [(source, target) for target, source in sources.items() if source != target]
