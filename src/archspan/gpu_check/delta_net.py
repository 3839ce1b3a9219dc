"""The operations of Qwen3.5's layers at their real sizes, for `forms.checks`."""

from torch import Tensor

from archspan.device import current_device, resolve_dtype
from archspan.ops import forms
from archspan.ops.attention import Tree
from archspan.ops.delta_rule.forks import Forks, delta_net
from archspan.ops.delta_rule.gates import decay_and_beta, gated_norm
from archspan.ops.output_gate import sigmoid_gated

TREE = Tree(70, (Tree(21), Tree(130)))
HEAD_DIM = 128
SHARING = 2
TAPS = 4


def _leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
    tensors = forms.random_tensors(shapes, resolve_dtype("auto"), current_device())
    return [tensor.requires_grad_() for tensor in tensors]


def gated_delta_net(key_heads: int) -> Tensor:
    """The convolution, the rule with a forked state, and the gated norm."""
    tokens, heads, features = TREE.size, SHARING * key_heads, (2 + SHARING) * HEAD_DIM
    projected, weight = _leaves((tokens, key_heads, features), (key_heads, features, TAPS))
    gates = decay_and_beta(*_leaves((tokens, heads), (tokens, heads), (heads,), (heads,)))
    out = delta_net(projected, weight, *gates, HEAD_DIM, Forks([TREE], TAPS, current_device()))
    return gated_norm(out, *_leaves((tokens, key_heads, SHARING * HEAD_DIM), (HEAD_DIM,)), 1e-6)


def output_gate(heads: int) -> Tensor:
    return sigmoid_gated(*_leaves((TREE.size, 1, heads * 256), (TREE.size, heads, 256)))
