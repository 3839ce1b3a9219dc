"""From a server's answer to checked tokens, each with its log-prob and the version of its weights."""

from dataclasses import dataclass, field

import numpy

from archspan.batch.kept_ids import NO_ID
from archspan.batch.routes import Routes
from archspan.errors import RunError
from archspan.rollout.servers.endpoint import Endpoint, missed_update
from archspan.rollout.servers.experts import ExpertLayers
from archspan.rollout.servers.generation import Answer, Query


@dataclass
class Tokens:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)  # as in `Answer`
    kept_ids: list[numpy.ndarray] = field(default_factory=list)
    routes: Routes | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def extend(self, other: "Tokens", count: int) -> None:
        """By the first `count` of `other`, without their routes."""
        self.ids += other.ids[:count]
        self.logprobs += other.logprobs[:count]
        self.versions += other.versions[:count]
        self.kept_ids += other.kept_ids[:count]

    def padded_kept_ids(self, top_k: int) -> numpy.ndarray:
        """Wider than `top_k` if the server kept ids that tie with the last."""
        lengths = numpy.array([len(row) for row in self.kept_ids], dtype=int)
        padded = numpy.full((len(self), lengths.max(initial=top_k)), NO_ID, dtype=numpy.int32)
        if self.kept_ids:
            padded[numpy.arange(padded.shape[1]) < lengths[:, None]] = numpy.concatenate(self.kept_ids)
        return padded

    def version_runs(self) -> tuple[tuple[int, int], ...]:
        runs: list[tuple[int, int]] = []
        for index, version in enumerate(self.versions):
            if not runs or runs[-1][1] != version:
                runs.append((index, version))
        return tuple(runs)


def check_answer(endpoint: Endpoint, query: Query, answer: Answer, row: int, prompt_tokens: int) -> None:
    if len(answer.ids) != len(answer.logprobs) or len(answer.ids) > query.max_tokens:
        raise RunError(
            f"{endpoint.url} gave {len(answer.ids)} tokens with {len(answer.logprobs)} log-probs, and was "
            f"asked for at most {query.max_tokens}."
        )
    if answer.prompt_tokens not in (None, prompt_tokens):
        raise RunError(
            f"The server made {answer.prompt_tokens} tokens of row {row}, and we made {prompt_tokens}. "
            "Give it the image settings of data.processor_kwargs."
        )
    if query.scored_id is not None and query.scored_id not in answer.scores:
        raise RunError(f"{endpoint.url} did not give the log-prob of token {query.scored_id}.")
    if query.sampling.with_kept_ids:
        if len(answer.kept_ids) != len(answer.ids):
            raise RunError(
                f"{endpoint.url} gave {len(answer.ids)} tokens with {len(answer.kept_ids)} sampling masks. For "
                "rollout.sampling_mask, vLLM needs --return-sampling-mask."
            )
        if not all(token in kept for token, kept in zip(answer.ids, answer.kept_ids, strict=True)):
            raise RunError(f"{endpoint.url} drew a token that is not in its sampling mask, for row {row}.")


def checked_routes(
    endpoint: Endpoint, answer: Answer, layers: ExpertLayers, start: int, prompt_tokens: int
) -> Routes | None:
    """An answer that was cut short may have none. The request that goes on from it then asks for them."""
    is_whole = answer.is_finished and not answer.is_aborted
    if answer.experts is None:
        if is_whole:
            raise RunError(
                f"{endpoint.url} gave no routes. For rollout.router_replay it needs --enable-return-routed-experts."
            )
        return None
    try:
        routes = Routes(start, layers.choices(answer.experts))
    except ValueError as error:
        raise RunError(f"rollout.router_replay cannot use the routes of {endpoint.url}: {error}.") from None
    stop = prompt_tokens + len(answer.ids) - 1
    if is_whole and routes.stop != stop:
        raise RunError(
            f"{endpoint.url} gave the routes of {len(routes.choices)} tokens, and not of {stop - start}."
        )
    return routes.before(stop)


def versioned(endpoint: Endpoint, answer: Answer, version_when_asked: int, newest_version: int) -> Tokens:
    """A request can slip in around a pause, so the server's label counts where it gives one."""
    possible = {str(version): version for version in range(version_when_asked, newest_version + 1)}
    versions, version = [], version_when_asked
    for index in range(len(answer.ids)):
        if (label := answer.labels.get(index)) is not None:
            if label not in possible:
                raise missed_update(endpoint, label, newest_version)
            version = possible[label]
        versions.append(version)
    return Tokens(answer.ids, answer.logprobs, versions, answer.scores, answer.kept_ids)
