"""An episode's arrays while it is being played."""

from dataclasses import dataclass, replace

import numpy

from archspan.batch.episode import Branch, Episode, Prompt, common_length
from archspan.rollout.request import Completion

NO_IDS = numpy.zeros(0, dtype=numpy.int32)


@dataclass(frozen=True)
class _Context:
    """What the model reads."""

    prompt: Prompt
    places: numpy.ndarray  # for each of its ids, the index in the episode's prompt and response together

    def extended(self, ids: numpy.ndarray, first_place: int) -> "_Context":
        places = numpy.arange(first_place, first_place + len(ids), dtype=numpy.int32)
        return _Context(self.prompt.followed_by(ids), numpy.concatenate([self.places, places]))


@dataclass(frozen=True)
class _Unread:
    """What the agent has added since the last sampled token. It joins the episode once the model reads it."""

    ids: numpy.ndarray
    context: _Context
    branch: Branch | None = None


class Trajectory:
    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.runs: list[tuple[numpy.ndarray, Completion]] = []  # the ids that were given, and those sampled
        self.branches: list[Branch] = []
        self.sampled_up_to = 0
        self.first = _Context(prompt, numpy.arange(len(prompt.ids), dtype=numpy.int32))
        self.read = self.first  # up to the last sampled token
        self.unread = _Unread(NO_IDS, self.read)

    @property
    def length(self) -> int:
        """Of the response, with what is unread."""
        return self.sampled_up_to + len(self.unread.ids)

    @property
    def context(self) -> Prompt:
        return self.unread.context.prompt

    def add_sampled(self, completion: Completion) -> None:
        self.runs.append((self.unread.ids, completion))
        if self.unread.branch:
            self.branches.append(self.unread.branch)
        self.read = self.unread.context.extended(completion.ids, len(self.prompt.ids) + self.length)
        self.sampled_up_to = self.length + len(completion.ids)
        self.unread = _Unread(NO_IDS, self.read)

    def follow_with(self, ids: list[int], limit: int) -> bool:
        """Put `ids` after the last sampled token, if the response then stays under `limit`."""
        given = numpy.asarray(ids, dtype=numpy.int32)
        return self._offer(_Unread(given, self.read.extended(given, self._next_place)), limit)

    def switch_to(self, prompt: Prompt, limit: int) -> bool:
        """Begin another sequence. What it shares with the last one or the first does not lengthen the response.

        So its images are the first one's: only there does a placeholder stand for an image.
        """
        earlier = max(
            self.read, self.first, key=lambda context: common_length(context.prompt.ids, prompt.ids)
        )
        shared = common_length(earlier.prompt.ids, prompt.ids)
        parent = int(earlier.places[shared - 1]) if shared else -1
        given = prompt.ids[shared:]
        kept = _Context(replace(prompt, ids=prompt.ids[:shared]), earlier.places[:shared])
        branch = Branch(self.sampled_up_to, parent) if parent != self._next_place - 1 else None
        return self._offer(_Unread(given, kept.extended(given, self._next_place), branch), limit)

    @property
    def _next_place(self) -> int:
        return len(self.prompt.ids) + self.sampled_up_to

    def _offer(self, unread: _Unread, limit: int) -> bool:
        fits = self.sampled_up_to + len(unread.ids) < limit
        if fits:
            self.unread = unread
        return fits

    def response_ids(self) -> numpy.ndarray:
        """They end at the last sampled token."""
        return numpy.concatenate(
            [NO_IDS, *(ids for given, sampled in self.runs for ids in (given, sampled.ids))]
        )

    def episode(self) -> Episode:
        mask = numpy.zeros(self.sampled_up_to, dtype=bool)
        logprobs = numpy.zeros(self.sampled_up_to, dtype=numpy.float32)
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
            per_token={"rollout_logprobs": logprobs},
            versions=tuple(versions),
        )
