"""An aggregation is a weight for each token, fixed before the batch is split up in any way."""

from collections.abc import Sequence


def token_weights(lengths: Sequence[int], aggregation: str, max_length: int) -> list[float]:
    """For each episode of an update, the weight of each of its `length` unmasked tokens."""
    episodes = max(1, len([length for length in lengths if length > 0]))
    if aggregation == "seq-mean-token-mean":
        return [1 / (episodes * max(1, length)) for length in lengths]
    denominator = {
        "token-mean": max(1, sum(lengths)),
        "token-sum": 1,
        "seq-mean-token-sum": episodes,
        "seq-mean-token-sum-norm": episodes * max_length,
    }[aggregation]
    return [1 / denominator] * len(lengths)
