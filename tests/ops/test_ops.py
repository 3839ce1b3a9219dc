"""Each operation against a formula in float64: plain and compiled on a CPU, and on the simulated device."""

import functools
import gc
import math
import random
from functools import partial
from unittest import mock

import formulas
import pytest
import simulated
import torch
import torch.distributed as dist
from formulas import assert_close, assert_same_function
from simulated import on_device
from support import ONE
from torch.nn import functional
from watch import compilations, small_dense_blocks

from archspan.device import current_device
from archspan.megatron import ranks
from archspan.ops import forms, fusion, head
from archspan.ops.activation import gated
from archspan.ops.attention import Plan, Scoring, Tree, attention
from archspan.ops.attention.trees import indices
from archspan.ops.experts import Groups, Sorting, grouped_linear
from archspan.ops.linear import column_linear, embedding, row_linear
from archspan.ops.norm import rms_norm
from archspan.ops.packed_weight import PackedWeight, can_pack
from archspan.ops.recompute import recomputing
from archspan.ops.rope import expand_and_rotate, split_and_rotate

F32, BF16 = torch.float32, torch.bfloat16
PLAIN = [(place, dtype) for place in ("cpu", "cuda") for dtype in (F32, BF16)]
# Compiling takes seconds, so each device does it in one format. Float32 is the stricter test.
COMPILED = [("cpu, compiled", F32), ("cuda, compiled", BF16)]


def at(places):
    """Runs a test at each place, with its dtype. No form may give way, for then the test would miss it."""

    def decorate(test):
        @functools.wraps(test)
        def checked(**arguments):
            known = len(forms.choices)
            test(**arguments)
            assert not [line for choice in forms.choices[known:] for line in choice.failures]

        @functools.wraps(test)
        def placed(place, **arguments):
            is_compiled = place.endswith("compiled")
            if place.startswith("cuda"):
                on_device(test, eager=not is_compiled)(place=place, **arguments)
            else:
                with mock.patch.object(fusion, "CPU_MIN_ELEMENTS", 0 if is_compiled else math.inf):
                    checked(place=place, **arguments)

        placed.undecorated = checked
        return pytest.mark.parametrize(("place", "dtype"), places, ids=str)(placed)

    return decorate


def here(tensor):
    return tensor.to(current_device())


def assert_attention(trees, window, spans, heads, sizes, dtype, cap=None):
    (key_heads, sharing), (head_dim, value_dim) = heads, sizes
    plan, scale = Plan(trees, window, current_device(), spans), 1.5 * head_dim**-0.5
    seen = formulas.seen_keys(trees, window)[indices(plan.spans)]
    queries, keys = seen.shape
    assert_same_function(
        lambda *inputs: attention(*inputs, plan, Scoring(scale, cap)),
        partial(formulas.attention, seen=seen, scale=scale, cap=cap),
        [(queries, key_heads * sharing, head_dim), (keys, key_heads, head_dim), (keys, key_heads, value_dim)],
        dtype,
    )


# Head sizes of keys and values, a window, a soft cap, and the kernel that an H100 takes in bfloat16.
ATTENTIONS = [
    ((64, 64), None, None, "cuDNN"),
    ((128, 128), None, None, "cuDNN"),
    ((64, 64), 100, None, "cuDNN"),
    ((192, 128), None, None, "cuDNN"),
    ((80, 80), 5, None, "flash"),
    ((14, 10), None, None, "flash"),
    ((6, 6), 100, None, "flash"),
    ((16, 16), 40, 2.0, "matmuls"),
]


@pytest.mark.parametrize("seed", range(len(ATTENTIONS)))
@at(PLAIN)
def test_attention(place, dtype, seed):
    rng, (sizes, window, cap, kernel) = random.Random(seed), ATTENTIONS[seed]
    trees = [Tree(70, (Tree(3), Tree(50), Tree(1))), *formulas.random_trees(rng, 1 + seed % 4, 50)]
    total, heads = sum(tree.size for tree in trees), (rng.randint(1, 3), rng.randint(1, 4))
    forms.forget("attention")
    with small_dense_blocks():
        for spans in ([range(total)], [range(20, total // 3), range(total - total // 4, total)]):
            assert_attention(trees, window, spans, heads, sizes, dtype, cap)
    (choice,) = [choice for choice in forms.choices if choice.operation == "attention"]
    assert not choice.failures
    if place == "cuda":
        assert choice.form == (kernel if dtype == BF16 else "matmuls")


@at(COMPILED)
def test_attention_with_a_compiled_softmax(place, dtype):
    trees = [Tree(70, (Tree(3), Tree(50), Tree(1))), Tree(20, (Tree(5), Tree(9)))]
    assert_attention(trees, 40, (), (2, 2), (16, 16), dtype, cap=2.0)


@at([("cpu", F32), ("cuda", BF16)])
def test_attention_in_which_every_branch_is_one_token(place, dtype):
    assert_attention(
        [Tree(9, (Tree(4), Tree(1))), Tree(5, (Tree(1), Tree(1)))], None, (), (2, 2), (16, 16), dtype
    )


@on_device(eager=True)
def test_cudnn_takes_large_blocks_at_the_real_thresholds():
    forms.forget("attention")
    trees = [Tree(1100, (Tree(10), Tree(2050), Tree(30)))]
    with simulated.record() as ledger:
        assert_attention(trees, None, (), (1, 1), (64, 64), BF16)
    assert [call.causal for call in Plan(trees, None, current_device()).calls(True) if call.dense] == [
        True,
        False,
    ]
    assert any("cudnn" in entry.name for entry in ledger.entries) and not forms.new_failures()


@on_device(dry=True, eager=True)
def test_cudnn_sees_few_shapes_over_many_lengths():
    from archspan.ops.attention.calls import PlannedAttention
    from archspan.ops.attention.gpu_kernels import Cudnn

    rng, counts = random.Random(0), []
    simulated.cudnn_shapes.clear()
    for _ in range(300):
        tree = Tree(rng.randint(200, 4000), tuple(Tree(rng.randint(100, 8000)) for _ in range(3)))
        heads = torch.empty(tree.size, 32, 128, dtype=BF16, device="cuda")
        PlannedAttention.apply(heads, heads, heads, Plan([tree], None, heads.device), Scoring(1.0), Cudnn())
        counts.append(len(simulated.cudnn_shapes))
    assert 0 < counts[-1] <= 100 and counts[-1] - counts[200] <= 10


def assert_head(dtype, cap):
    targets = torch.arange(41) * 7 % 65
    assert_same_function(
        lambda hidden, weight: head.logprobs_and_entropy(hidden, weight / 4, here(targets), 65, 0.5, cap=cap),
        lambda hidden, weight: formulas.logprobs_and_entropy(hidden @ weight[:65].T / 4, targets, 0.5, cap),
        [(41, 10), (68, 10)],
        dtype,
    )


def small_chunks(rows, vocabulary):
    return mock.patch.object(head, "CHUNK_LOGITS", rows * vocabulary)


@pytest.mark.parametrize("kept_chunks", [0, 1, 3])
@pytest.mark.parametrize("cap", [None, 2.0])
@at(PLAIN)
def test_the_head_across_chunks(place, dtype, cap, kept_chunks):
    with small_chunks(16, 65), mock.patch.object(head, "KEPT_BYTES", kept_chunks * 14 * 65 * dtype.itemsize):
        assert_head(dtype, cap)


@at(COMPILED)
def test_the_compiled_head(place, dtype):
    with small_chunks(16, 65):
        assert_head(dtype, 2.0)


@at(PLAIN)
def test_weight_gradients_are_added_to_main_grad(place, dtype):
    """The first weight is both the embedding and the head."""
    ranks.initialize(ONE)
    group, generator = dist.group.WORLD, torch.Generator().manual_seed(0)
    ids, targets, sizes = torch.arange(30) % 11, torch.arange(30) % 23, [19, 0, 11]
    shapes = [(24, 16), (32, 16), (3, 8, 32), (16, 8)]
    values = [(torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(dtype) for shape in shapes]

    table, up, experts, down = exact = [value.double().requires_grad_() for value in values]
    parts = zip((table[ids] @ up.T).split(sizes), experts, strict=True)
    hidden = torch.cat([part @ matrix.T for part, matrix in parts]) @ down.T
    sum(formulas.logprobs_and_entropy(hidden @ table[:23].T, targets, 1.0)).sum().backward()

    table, up, experts, down = weights = [torch.nn.Parameter(here(value)) for value in values]
    for weight in weights:
        weight.main_grad = torch.ones_like(weight, dtype=F32)
    for _ in range(2):
        hidden = column_linear(embedding(here(ids), table, group), up, group)
        hidden = row_linear(grouped_linear(hidden, experts, Groups(here(torch.tensor(sizes)))), down, group)
        with small_chunks(8, 23):
            sum(head.logprobs_and_entropy(hidden, table, here(targets), 23, 1.0)).sum().backward()
        for weight in weights:  # as Megatron's hook does
            if not getattr(weight, "grad_added_to_main_grad", False):
                assert weight is experts and (place, dtype) == ("cuda", F32)  # it has no grouped_mm
                weight.main_grad += weight.grad
            weight.grad = None
    for weight, expected in zip(weights, exact, strict=True):
        assert_close(weight.main_grad - 1, 2 * expected.grad, dtype)


@at(PLAIN + COMPILED)
def test_the_norm(place, dtype):
    for rows in (1, 700):
        assert_same_function(
            lambda hidden, weight: rms_norm(hidden, weight, 0.1),
            lambda hidden, weight: functional.rms_norm(hidden, [67], weight, 0.1),
            [(rows, 67), (67,)],
            dtype,
        )


@at(PLAIN + COMPILED)
def test_the_gated_activation(place, dtype):
    for rows in (1, 700):
        assert_same_function(
            lambda gate_up, scale: gated(gate_up, scale, functional.silu),
            lambda gate_up, scale: gate_up[:, :67] * gate_up[:, :67].sigmoid() * gate_up[:, 67:] * scale,
            [(rows, 2 * 67), (rows, 1)],
            dtype,
        )


@at(PLAIN + COMPILED)
def test_partial_rope_after_norms(place, dtype):
    angles = torch.randn(9, 1, 19, generator=torch.Generator().manual_seed(0))

    def formula(qkv, query_norm, key_norm):
        query = functional.rms_norm(qkv[:, :, :3].flatten(1, 2), [41], query_norm, 0.1)
        key = functional.rms_norm(qkv[:, :, 3], [41], key_norm, 0.1)
        return formulas.rotated(query, angles), formulas.rotated(key, angles), qkv[:, :, 4]

    assert_same_function(
        lambda qkv, *norms: split_and_rotate(qkv, here(angles.cos()), here(angles.sin()), *norms, 0.1),
        formula,
        [(9, 2, 5, 41), (41,), (41,)],
        dtype,
    )


def assert_latent_rope(dtype, interleaved):
    angles = torch.randn(9, 1, 4, generator=torch.Generator().manual_seed(0))

    def turned(rotary):
        return formulas.rotated(
            torch.cat([rotary[..., ::2], rotary[..., 1::2]], -1) if interleaved else rotary, angles
        )

    def formula(query, key_value, shared_key):
        key = torch.cat([key_value[..., :6], turned(shared_key).repeat(1, 3, 1)], -1)
        return torch.cat([query[..., :6], turned(query[..., 6:])], -1), key, key_value[..., 6:]

    assert_same_function(
        lambda *inputs: expand_and_rotate(*inputs, here(angles.cos()), here(angles.sin()), interleaved),
        formula,
        [(9, 3, 14), (9, 3, 16), (9, 1, 8)],
        dtype,
    )


@at(PLAIN + COMPILED[1:])
def test_latent_rope(place, dtype):
    assert_latent_rope(dtype, interleaved=True)
    if "compiled" not in place:
        assert_latent_rope(dtype, interleaved=False)


def mixture(choices, hidden, scale, weight):
    sorting = Sorting(here(choices), len(weight))
    results = grouped_linear(sorting.spread(hidden), weight, Groups(sorting.counts))
    return sorting.combine(results * sorting.arrange(scale))


def random_choices(tokens):
    """Three of seven experts. The first, the last and one between get no token."""
    scores = torch.rand(tokens, 4, generator=torch.Generator().manual_seed(0))
    return torch.tensor([1, 2, 4, 5])[scores.topk(3).indices]


@at(PLAIN + COMPILED)
def test_experts_of_which_some_are_empty(place, dtype):
    choices = random_choices(50)
    assert_same_function(
        partial(mixture, choices),
        lambda hidden, scale, weight: torch.einsum("ti,tc,tcoi->to", hidden, scale, weight[choices]),
        [(50, 16), (50, 3), (7, 16, 16)],
        dtype,
    )


@at(PLAIN)
def test_a_rank_whose_experts_get_no_token(place, dtype):
    rows = here(torch.zeros(0, 16, dtype=dtype)).requires_grad_()
    weight = here(torch.ones(2, 16, 16, dtype=dtype)).requires_grad_()
    out = grouped_linear(rows, weight, Groups(here(torch.zeros(2, dtype=torch.long))))
    gated(out, out[:, :1], functional.silu).sum().backward()
    assert rows.grad.shape == rows.shape and not weight.grad.any()


@on_device(eager=True)
def test_experts_neither_add_with_atomics_nor_sync():
    choices = here(random_choices(50))
    inputs = [
        torch.randn(shape, dtype=BF16, device="cuda").requires_grad_()
        for shape in [(50, 16), (50, 3), (7, 16, 16)]
    ]
    mixture(choices, *inputs).sum().backward()  # the checks sync
    with simulated.record() as ledger:
        mixture(choices, *inputs).sum().backward()
    names = [entry.name for entry in ledger.entries]
    # The one sum by index is the gradient of the routing weights' order, in which no index repeats.
    (by_index,) = [
        e for e in ledger.entries if any(word in e.name for word in ("index_add", "scatter_add", "index_put"))
    ]
    assert by_index.nbytes < 50 * 3 * 16 * BF16.itemsize
    assert sum("grouped_mm" in name for name in names) == 3 and not ledger.syncs


def cheap_parts(hidden, norm, up, down):
    """Each part's output is saved by a matmul or by attention."""
    group, angles = dist.group.WORLD, here(torch.arange(len(hidden) * 8.0).view(-1, 1, 8))
    wide = column_linear(rms_norm(hidden, norm, 0.1), up, group)
    heads = split_and_rotate(wide.view(-1, 2, 4, 16), angles.cos(), angles.sin(), None, None, 0.1)
    attended = attention(*heads, Plan([Tree(len(hidden))], None, hidden.device), Scoring(0.25)).flatten(1)
    return row_linear(gated(wide, None, functional.silu), down, group) + attended


@pytest.mark.parametrize(("part", "width"), [("norm", 64), ("activation", 64), ("rope", 128)])
@at([("cpu", F32), ("cuda", BF16)])
def test_a_recomputed_part_frees_its_output_and_changes_no_gradient(place, dtype, part, width):
    ranks.initialize(ONE)
    inputs = forms.random_tensors([(256, 64), (64,), (128, 64), (64, 64)], dtype, current_device())
    leaves, held, grads = [tensor.requires_grad_() for tensor in inputs], [], []
    for parts in ((), (), (part,)):  # the first pass runs the checks
        gc.collect()
        before = torch.cuda.memory_allocated()
        with recomputing(parts):
            total = cheap_parts(*leaves).float().square().sum()
        held.append(torch.cuda.memory_allocated() - before)
        with torch.autograd.set_multithreading_enabled(False):  # another thread would free memory late
            grads.append([grad.cpu() for grad in torch.autograd.grad(total, leaves)])
        del total
    torch.testing.assert_close(grads[2], grads[1], atol=0, rtol=0)
    if place == "cuda":
        assert held[1] - held[2] == 256 * width * dtype.itemsize, held


def test_an_output_that_was_changed_in_place_is_not_recomputed():
    hidden, weight = (tensor.requires_grad_() for tensor in (torch.randn(5, 8), torch.randn(8)))
    grads = []
    for parts in ((), ("norm",)):
        with recomputing(parts):
            total = rms_norm(hidden, weight, 0.1).add_(1).square().sum()
        grads.append(torch.autograd.grad(total, (hidden, weight)))
    torch.testing.assert_close(*grads, atol=0, rtol=0)


@at(PLAIN + COMPILED)
def test_a_nan_is_not_lost(place, dtype):
    """With the other tests' sizes, so that nothing more is compiled."""

    def spoiled(*shape):
        tensor = torch.ones(shape, dtype=dtype)
        tensor[1, ..., 3] = torch.nan
        return here(tensor)

    ones, heads = here(torch.ones(68, 67, dtype=dtype)), spoiled(3, 2, 16)
    plan, targets = Plan([Tree(3)], 40, current_device()), here(torch.zeros(3, dtype=torch.long))
    outputs = [
        gated(spoiled(3, 2 * 67), ones[:3, :1], functional.silu),
        rms_norm(spoiled(3, 67), ones[0], 0.1),
        attention(heads, heads, heads, plan, Scoring(1.5 * 16**-0.5, 2.0)),
        *head.logprobs_and_entropy(spoiled(3, 67), ones, targets, 65, 1.0, cap=2.0),
    ]
    if "compiled" not in place:
        outputs.append(attention(heads, heads, heads, plan, Scoring(1.0)))
    assert all(output[1].isnan().any() for output in outputs)


@at(COMPILED)
def test_a_new_length_compiles_nothing(place, dtype):
    def run(rows):
        shapes = [(rows, 67), (67,), (rows, 2 * 67), (rows, 1), (rows, 16), (rows, 3), (7, 16, 16)]
        hidden, norm, gate_up, scale, *experts = (
            tensor.requires_grad_() for tensor in forms.random_tensors(shapes, dtype, current_device())
        )
        outputs = (
            rms_norm(hidden, norm, 0.1),
            gated(gate_up, scale, functional.silu),
            mixture(random_choices(rows), *experts),
        )
        sum(out.sum() for out in outputs).backward()

    run(40)
    before = compilations()
    for rows in (1, 2, 3, 16, 67, 1024, 4096):
        run(rows)
    assert compilations() == before > 0
    for rows in (4097, 5001, 9000):
        run(rows)
    # On a CPU, Inductor sums more than 4,096 rows by another method. That is the norm's weight gradient.
    assert compilations() - before <= place.startswith("cpu")


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("rows", [1, 5, 130])
def test_a_packed_weight(rows, dtype):
    generator = torch.Generator().manual_seed(0)  # small whole numbers, so that sums are exact
    hidden, weight, bias = (
        torch.randint(-2, 3, shape, generator=generator).to(dtype) for shape in ((rows, 49), (67, 49), (67,))
    )
    if not can_pack(weight.dtype, weight.device):
        pytest.skip("oneDNN does not take this format on this CPU")
    assert torch.equal(PackedWeight(weight).linear(hidden, bias), functional.linear(hidden, weight, bias))
