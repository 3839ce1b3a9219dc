"""A gated delta net over a pack of prefix trees. A node starts from the states with which its parent ends.

The nodes of one depth are independent, so they share a call. They are laid out depth by depth in one stream, each
after the few tokens before it that its convolution sees. Those rows do not touch the recurrent state.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from archspan.device import to_device
from archspan.ops.attention.trees import Tree
from archspan.ops.delta_rule import Lengths, delta_rule
from archspan.ops.delta_rule.gates import convolve_and_split

NOTHING = -1  # before a sequence's first token


class _Node(NamedTuple):
    tokens: range
    history: tuple[int, ...]  # the tokens before it
    parent: int  # among the nodes of the depth above


class Level(NamedTuple):
    lengths: Lengths
    parents: Tensor


def _by_depth(trees: Sequence[Tree], history: int) -> list[list[_Node]]:
    levels: list[list[_Node]] = []
    start = 0
    pending = [(tree, 0, (NOTHING,) * history, 0) for tree in reversed(trees)]
    while pending:
        tree, depth, before, parent = pending.pop()
        length = tree.length
        while len(tree.children) == 1:  # nothing forks here
            (tree,) = tree.children
            length += tree.length
        if length:
            if depth == len(levels):
                levels.append([])
            tokens = range(start, start + length)
            levels[depth].append(_Node(tokens, before, parent))
            seen = (*before, *tokens[max(0, len(tokens) - history) :])
            start, before = tokens.stop, seen[len(seen) - history :]
            depth, parent = depth + 1, len(levels[depth]) - 1
        pending += [(child, depth, before, parent) for child in reversed(tree.children)]
    return levels


class Forks:
    """The stream of a pack, for a convolution of `taps`. Layers share it.

    `order` has each of the pack's tokens' row in the inputs and outputs, if those are not in the pack's order.
    """

    def __init__(
        self, trees: Sequence[Tree], taps: int, device: torch.device, order: Tensor | None = None
    ) -> None:
        levels = _by_depth(trees, taps - 1)
        self.levels = [
            Level(
                Lengths([taps - 1 + len(node.tokens) for node in level], device),
                to_device(torch.tensor([node.parent for node in level]), device),
            )
            for level in levels
        ]
        runs, is_own = [], []
        for level in levels:
            for node in level:
                runs += [
                    torch.tensor(node.history, dtype=torch.int64),
                    torch.arange(node.tokens.start, node.tokens.stop),
                ]
                is_own.append(torch.arange(taps - 1 + len(node.tokens)) >= taps - 1)
        stream, own = torch.cat(runs), torch.cat(is_own)
        self.rows = to_device(stream.clamp(min=0), device)  # of the inputs, for each row of the stream
        self.is_own = to_device(own, device)  # false for a node's history
        self.empty = to_device((stream == NOTHING).nonzero().flatten(), device)
        # In the stream, for each row of the inputs.
        self.places = to_device(own.nonzero().flatten()[stream[own].argsort()], device)
        if order is not None:
            self.rows, self.places = order[self.rows], self.places[order.argsort()]


def delta_net(
    projected: Tensor, weight: Tensor, log_decay: Tensor, beta: Tensor, key_dim: int, forks: Forks
) -> Tensor:
    """The convolution, then the rule. `projected` is [tokens, key heads, features], as `heads_of` reads it."""
    key_heads, features = projected.shape[1:]
    value_dim = (features - 2 * key_dim) * key_heads // beta.shape[1]
    stream = projected.index_select(0, forks.rows).index_fill_(0, forks.empty, 0)
    gates = [gate.index_select(0, forks.rows) * forks.is_own.unsqueeze(1) for gate in (log_decay, beta)]

    sizes = [sum(level.lengths.lengths) for level in forks.levels]
    inputs = zip(*(tensor.split(sizes) for tensor in (stream, *gates)), strict=True)
    outputs, state = [], None
    for level, (rows, level_decay, level_beta) in zip(forks.levels, inputs, strict=True):
        # Level by level, or recomputation would convolve the whole pack again for each.
        query, key, value = convolve_and_split(rows, weight, key_dim, value_dim)
        if state is not None:
            state = state.index_select(0, level.parents)
        out, state = delta_rule(query, key, value, level_decay, level_beta, level.lengths, state)
        outputs.append(out)
    out = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return out.index_select(0, forks.places)
