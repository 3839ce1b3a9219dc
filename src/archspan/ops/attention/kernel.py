"""What computes one call of a plan."""

from typing import NamedTuple, Protocol

from torch import Tensor

from archspan.ops.attention.plan import Call


class Scoring(NamedTuple):
    scale: float
    cap: float | None = None  # a score becomes cap * tanh(score / cap)


class Kernel(Protocol):
    """Tensors are [tokens, heads, head_dim] and hold the call's rows alone. A log-sum-exp is [tokens, heads]."""

    takes_dense: bool  # whether it is faster on large blocks that come alone

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, call: Call, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        call: Call,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The call's share of the gradients. `out` and `lse` are those of all calls merged."""
