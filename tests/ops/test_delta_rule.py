"""The gated delta rule and its convolution, against the paper's recurrence and transformers."""

import random

import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5 as reference

from archspan.ops import delta_rule as rule
from archspan.ops import forms
from archspan.ops.attention.trees import Tree, nodes
from archspan.ops.delta_rule import Lengths, forks
from archspan.ops.delta_rule.convolution import causal_convolution

CPU = torch.device("cpu")
KEY, VALUE = torch.empty(0, 2, 8), torch.empty(0, 6, 4)


def as_in_the_paper(query, key, value, log_decay, beta, state):
    """S = S (alpha (I - beta k k^T)) + beta v k^T and o = S q, where S is [value dim, key dim]."""
    query, key = (heads.repeat_interleave(3, dim=1).unsqueeze(-1) for heads in (query, key))
    state, outputs = state.mT, []
    for q, k, v, alpha, b in zip(query, key, value.unsqueeze(-1), log_decay.exp(), beta, strict=True):
        alpha, b = alpha[:, None, None], b[:, None, None]
        state = state @ (alpha * (torch.eye(8) - b * k @ k.mT)) + b * v @ k.mT
        outputs.append((state @ q).squeeze(-1))
    return torch.stack(outputs), state.mT


@pytest.mark.parametrize("form", [rule.definition, rule.delta_rule])
def test_each_sequence_follows_the_papers_recurrence(form):
    lengths = Lengths([70, 1, 129, 64], CPU)
    *inputs, states = rule.random_inputs(KEY, VALUE, lengths)
    out, final = form(*inputs, lengths, states)
    each = zip(*(tensor.split(lengths.lengths) for tensor in inputs), states, strict=True)
    outputs, finals = zip(*(as_in_the_paper(*sequence) for sequence in each), strict=True)
    forms.require_close([out, final], [torch.cat(outputs), torch.stack(finals)], torch.float32)


@pytest.mark.parametrize("block", [1, 5, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_chunks_give_the_definitions_gradients(monkeypatch, block, dtype):
    monkeypatch.setattr(rule.matmuls, "BLOCK", block)
    rule.check(KEY.to(dtype), VALUE.to(dtype), rule.matmuls.chunked)


def test_the_check_sees_a_lost_gradient_of_the_state():
    def kernel(*arguments):
        out, state = rule.matmuls.chunked(*arguments)
        return out, state.detach() + 0 * state

    with pytest.raises(forms.Mismatch):
        rule.check(KEY, VALUE, kernel)


def test_a_decay_to_nothing_leaves_finite_gradients():
    lengths = Lengths([100], CPU)
    inputs = rule.random_inputs(KEY, VALUE, lengths)[:5]
    inputs[3] = torch.full_like(inputs[3], -80.0)
    leaves = [tensor.requires_grad_() for tensor in inputs]
    out, _ = rule.delta_rule(*leaves, lengths)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), leaves))


@pytest.mark.parametrize("taps", [1, 4])
def test_a_convolution_goes_on_from_its_state(taps):
    lengths = Lengths([5, 1, 2], CPU)
    rows, weight, states = forms.random_tensors([(8, 6), (6, taps), (3, taps - 1, 6)], torch.float32, CPU)
    out, final = causal_convolution(rows, weight, lengths, states)
    for index, part in enumerate(rows.split(lengths.lengths)):
        whole = torch.cat([states[index], part])
        expected = functional.silu(functional.conv1d(whole.T, weight.unsqueeze(1), groups=6)).T
        torch.testing.assert_close(out.split(lengths.lengths)[index], expected)
        assert torch.equal(final[index], whole[len(part) :])


def random_tree(generator, depth):
    children = [
        random_tree(generator, depth - 1) for _ in range(generator.choice([0, 1, 2, 3]) if depth else 0)
    ]
    return Tree(generator.choice([0, 1, 2, 9, 70] if children else [1, 2, 9, 70]), tuple(children))


def as_in_transformers(projected, weight, log_decay, beta):
    mixed = reference.causal_conv1d_fn(projected.flatten(1).T[None], weight.flatten(0, 1), activation="silu")
    query, key, value = mixed.mT.unflatten(2, (2, -1)).split([8, 8, 12], dim=-1)
    out, _ = reference.torch_recurrent_gated_delta_rule(
        query.repeat_interleave(3, dim=2),
        key.repeat_interleave(3, dim=2),
        value.reshape(1, -1, 6, 4),
        g=log_decay[None],
        beta=beta[None],
        use_qk_l2norm_in_kernel=True,
    )
    return out[0]


@pytest.mark.parametrize(("seed", "taps"), [(0, 4), (1, 1), (2, 3), (3, 4), (5, 4)])
def test_forked_states_give_each_sequences_own_results_and_gradients(seed, taps):
    generator = random.Random(seed)
    trees = [random_tree(generator, 3) for _ in range(2)]
    size = sum(tree.size for tree in trees)
    shapes = [(size, 2, 28), (2, 28, taps), (size, 6), (size, 6), (size, 6, 4)]
    projected, weight, decay, rate, grad = forms.random_tensors(shapes, torch.float32, CPU, seed)
    leaves = [leaf.requires_grad_() for leaf in (projected, weight, -(decay - 3).exp(), rate.sigmoid())]
    log_decay, beta = leaves[2:]

    parts = []
    for node in nodes(trees):
        if node.tokens:
            path = [token for run in (*node.ancestors, node.tokens) for token in run]
            parts.append(
                as_in_transformers(projected[path], weight, log_decay[path], beta[path])[node.position :]
            )
    expected = torch.cat(parts)

    held = torch.tensor(generator.sample(range(size), size))
    stream = forks.Forks(trees, taps, CPU, held.argsort())
    found = forks.delta_net(projected[held], weight, log_decay[held], beta[held], 8, stream)[held.argsort()]
    forms.require_close(
        [found, *torch.autograd.grad(found, leaves, grad)],
        [expected, *torch.autograd.grad(expected, leaves, grad)],
        torch.float32,
    )


def test_calls_follow_the_trees_depth():
    wide = Tree(5, tuple(Tree(3, (Tree(1), Tree(2))) for _ in range(20)))
    levels = forks.Forks([wide, wide, Tree(4, (Tree(6),))], 4, CPU).levels
    assert [len(level.lengths) for level in levels] == [3, 40, 80]
