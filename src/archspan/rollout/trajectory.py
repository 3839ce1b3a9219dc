"""An episode's arrays while it is being played: a tree of sequences, any of which may be gone on from."""

from dataclasses import dataclass, replace

import numpy

from archspan.batch.episode import Branch, Episode, PlacedImage, Prompt
from archspan.batch.kept_ids import NO_ID, join_kept_ids
from archspan.batch.routes import Routes, unknown_routes
from archspan.rollout.request import Completion

NO_IDS = numpy.zeros(0, dtype=numpy.int32)


@dataclass(frozen=True, eq=False)
class _Sequence:
    """A path from a root of the tree to a leaf."""

    context: Prompt
    places: numpy.ndarray  # for each of its ids, the index in the episode's prompt and response together


class Trajectory:
    """A context joins it only together with what was sampled in it. What contexts share is held once."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.runs: list[tuple[numpy.ndarray, Completion]] = []  # the ids that were given, and those sampled
        self.branches: list[Branch] = []
        self.images: list[PlacedImage] = []  # among the ids that were given
        self.length = 0  # of the response
        self.sequences = [_Sequence(prompt, numpy.arange(len(prompt.ids), dtype=numpy.int32))]
        self.routes: list[tuple[numpy.ndarray, numpy.ndarray]] = []  # places, and their experts
        self.is_routed = numpy.zeros(len(prompt.ids), dtype=bool)  # for each place

    def _closest(self, context: Prompt) -> tuple[_Sequence, int]:
        """The newest of the sequences that share most with `context`, and how many tokens that is."""
        shares = [(other, other.context.shared_with(context)) for other in self.sequences]
        return max(reversed(shares), key=lambda share: share[1])

    def length_with(self, context: Prompt) -> int:
        """How long the response would be before the first token that is sampled in `context`."""
        _, shared = self._closest(context)
        return self.length + len(context.ids) - shared

    def routed_length(self, context: Prompt) -> int:
        """How many tokens at the start of `context` have their routes."""
        if not self.routes:
            return 0
        closest, shared = self._closest(context)
        missing = numpy.flatnonzero(~self.is_routed[closest.places[:shared]])
        return int(missing[0]) if len(missing) else shared

    def add(self, context: Prompt, completion: Completion) -> Prompt:
        """Gives the context with the completion after it."""
        if context.images and context.images is not self.prompt.images:
            raise ValueError("A context with other images than the prompt's must have them as later images.")
        closest, shared = self._closest(context)
        given = context.ids[shared:].copy()  # a view would keep the whole context alive
        next_place = len(self.prompt.ids) + self.length
        parent = int(closest.places[shared - 1]) if shared else -1
        if parent != next_place - 1:
            self.branches.append(Branch(self.length, parent))
        self.runs.append((given, replace(completion, routes=None)))
        self.images += context.later_images_from(shared, self.length)
        added = len(given) + len(completion.ids)
        self.length += added

        new_places = numpy.arange(next_place, next_place + added, dtype=numpy.int32)
        extended = context.followed_by(completion.ids)
        if shared == len(closest.places):
            self.sequences.remove(closest)
        self.sequences.append(_Sequence(extended, numpy.concatenate([closest.places[:shared], new_places])))
        self.is_routed = numpy.pad(self.is_routed, (0, added))
        if completion.routes:
            self._add_routes(self.sequences[-1].places, completion.routes)
        return extended

    def _add_routes(self, places: numpy.ndarray, routes: Routes) -> None:
        """A token keeps its first route. Those of a completion that was cut go on past its end."""
        routes = routes.before(len(places))
        places = places[routes.start : routes.stop]
        is_new = ~self.is_routed[places]
        self.routes.append((places[is_new], routes.choices[is_new]))
        self.is_routed[places] = True

    def _all_routes(self) -> numpy.ndarray | None:
        if not self.routes:
            return None
        routes = unknown_routes(len(self.is_routed), like=self.routes[0][1])
        for places, choices in self.routes:
            routes[places] = choices
        return routes

    def _kept_ids(self, is_sampled: numpy.ndarray) -> dict[str, numpy.ndarray]:
        parts = [sampled.kept_ids for _, sampled in self.runs if sampled.kept_ids is not None]
        if not parts:
            return {}
        rows = join_kept_ids(parts)
        column = numpy.full((self.length, rows.shape[1]), NO_ID, dtype=numpy.int32)
        column[is_sampled] = rows
        return {"kept_ids": column}

    def response_ids(self) -> numpy.ndarray:
        """They end at the last sampled token."""
        return numpy.concatenate(
            [NO_IDS, *(ids for given, sampled in self.runs for ids in (given, sampled.ids))]
        )

    def episode(self) -> Episode:
        mask = numpy.zeros(self.length, dtype=bool)
        logprobs = numpy.zeros(self.length, dtype=numpy.float32)
        versions: list[tuple[int, int]] = []
        stop = 0
        for given, sampled in self.runs:
            start = stop + len(given)
            stop = start + len(sampled.ids)
            mask[start:stop] = True
            logprobs[start:stop] = sampled.logprobs
            for first, version in sampled.versions:
                if not versions or versions[-1][1] != version:
                    versions.append((start + first, version))
        return Episode(
            self.prompt,
            self.response_ids(),
            mask,
            branches=tuple(self.branches),
            per_token={"rollout_logprobs": logprobs} | self._kept_ids(mask),
            versions=tuple(versions),
            images=tuple(self.images),
            routes=self._all_routes(),
        )
