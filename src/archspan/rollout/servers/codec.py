"""From a server's answer to checked tokens, each with its log-prob and the version of its weights."""

from dataclasses import dataclass, field

from archspan.errors import RunError
from archspan.rollout.servers.endpoint import Endpoint, missed_update
from archspan.rollout.servers.generation import Answer, Query


@dataclass
class Tokens:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)  # as in `Answer`

    def __len__(self) -> int:
        return len(self.ids)

    def extend(self, other: "Tokens", count: int) -> None:
        """By the first `count` of `other`."""
        self.ids += other.ids[:count]
        self.logprobs += other.logprobs[:count]
        self.versions += other.versions[:count]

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
    return Tokens(answer.ids, answer.logprobs, versions, answer.scores)
