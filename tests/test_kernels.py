"""Our operators against plain formulas: compiled, on torch's CPU kernels, and as they run on a GPU."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from archspan import native
from archspan.device import current_device
from archspan.engine.planning import plan, tokens
from archspan.episode import Episode, Prompt
from archspan.errors import RunError
from archspan.megatron import head, kernels
from archspan.megatron.pack import pack
from archspan.megatron.rope import rotate
from archspan.megatron.tiles import TilePlan, Tree, tree_attention
from archspan.native import operators, products
from archspan.workers.self_check import check_attention

DTYPES = {torch.float32: 1e-4, torch.bfloat16: 0.02}
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(params=["compiled", "torch", "plain"])
def path(request, monkeypatch):
    if request.param == "compiled":
        assert native.library() is not None, "the tests need a C++ compiler with OpenMP"
    else:
        monkeypatch.setattr(native, "library", lambda: None)
    if request.param == "plain":
        monkeypatch.setattr(kernels, "attend", kernels.plain_attend)
        monkeypatch.setattr(kernels, "attend_backward", kernels.plain_attend_backward)


def assert_same_function(ours, formula, shapes, dtype, device=None):
    """In value and in gradient, against the formula in float64."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    results = []
    for function, kind, where in ((ours, dtype, device or current_device()), (formula, torch.float64, "cpu")):
        leaves = [tensor.to(where, kind).requires_grad_() for tensor in inputs]
        out = function(*leaves).double().cpu()
        weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).double()
        results.append([out, *torch.autograd.grad((out * weights).sum(), leaves)])
    for found, expected in zip(*results, strict=True):
        assert (found.double().cpu() - expected).norm() <= DTYPES[dtype] * expected.norm()


@each_dtype
@pytest.mark.parametrize("seed", range(8))
def test_tree_attention(path, dtype, seed):
    rng = random.Random(seed)
    trees = [
        Tree(rng.randint(1, 150), tuple(rng.randint(1, 90) for _ in range(rng.randint(0, 4))))
        for _ in range(3)
    ]
    window, cap, total = rng.choice([None, None, 5, 100]), 2.0 if seed == 7 else None, sum(map(len, trees))
    spans = [range(total)] if seed % 2 else [range(total // 4), range(total - total // 4, total)]
    held = [index for span in spans for index in span]
    key_heads, sharing, channels = rng.randint(1, 3), rng.randint(1, 5), rng.choice([6, 16, 64, 80])

    places = [
        (number, branch, depth + tree.prompt * (branch > 0))
        for number, tree in enumerate(trees)
        for branch, length in enumerate((tree.prompt, *tree.responses))
        for depth in range(length)
    ]
    tree, branch, depth = torch.tensor(places).T
    distance = depth[:, None] - depth
    seen = (
        (tree[:, None] == tree)
        & ((branch[:, None] == branch) | (branch == 0))
        & (distance >= 0)
        & (distance < (window or total))
    )

    def formula(query, key, value):
        scores = torch.einsum("qhc,khc->hqk", query, key.repeat_interleave(sharing, 1)) * 0.3
        scores = cap * torch.tanh(scores / cap) if cap else scores
        weights = scores.masked_fill(~seen[held], -torch.inf).softmax(-1)
        return torch.einsum("hqk,khc->qhc", weights, value.repeat_interleave(sharing, 1))

    layout = TilePlan(trees, window, current_device(), spans)
    shapes = [
        (len(held), key_heads * sharing, channels),
        (total, key_heads, channels),
        (total, key_heads, channels - 2 * (seed == 3)),
    ]
    assert_same_function(lambda *own: tree_attention(*own, layout, 0.3, cap), formula, shapes, dtype)


@each_dtype
@pytest.mark.parametrize("cap", [None, 2.0])
def test_head(path, dtype, cap, monkeypatch):
    monkeypatch.setattr(head, "MIN_ROWS", 16)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)
    targets = torch.arange(41) * 7 % 65

    def ours(hidden, weight):
        return torch.stack(
            head.logprobs_and_entropy(hidden, weight / 4, targets.to(hidden.device), 65, 0.5, cap=cap)
        )

    def formula(hidden, weight):
        logits = hidden @ weight[:65].T / 4
        every = ((cap * torch.tanh(logits / cap) if cap else logits) / 0.5).log_softmax(1)
        return torch.stack([every[range(41), targets], -(every.exp() * every).sum(1)])

    assert_same_function(ours, formula, [(41, 10), (68, 10)], dtype)


@each_dtype
def test_rotation(path, dtype):
    angles = torch.randn(9, 1, 19)

    def formula(x):
        turned = torch.complex(x[..., :19], x[..., 19:38]) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag, x[..., 38:]], dim=-1)

    assert_same_function(
        lambda x: rotate(x, angles.cos().to(x), angles.sin().to(x)), formula, [(9, 3, 41)], dtype
    )


@each_dtype
@pytest.mark.parametrize(("rows", "width"), [(1, 5), (700, 67)])
def test_norm_and_swiglu(dtype, rows, width):
    def norm(x, weight):
        return torch.nn.functional.rms_norm(x, [width], weight, 0.1)

    def swiglu(x):
        return torch.nn.functional.silu(x[:, :width]) * x[:, width:]

    assert_same_function(
        lambda x, weight: operators.RMSNorm.apply(x, weight, 0.1),
        norm,
        [(rows, width), (width,)],
        dtype,
        "cpu",
    )
    assert_same_function(operators.SwiGLU.apply, swiglu, [(rows, 2 * width)], dtype, "cpu")


@given(*[st.sampled_from([1, 2, 5, 6, 49, 64, 130, 1600, 3100])] * 3, st.booleans(), st.booleans())
def test_products(m, n, k, a_transposed, b_transposed):
    if m * n * k < 3e8:
        a, b = (
            torch.randint(-2, 3, shape).bfloat16() for shape in ((m, k), (k, n))
        )  # so that sums are exact
        a, b = a.T.contiguous().T if a_transposed else a, b.T.contiguous().T if b_transposed else b
        expected, sums = a.float() @ b.float(), torch.ones(m, n)
        assert torch.equal(products.matmul(a, b), expected.bfloat16())
        products.add_product(sums, a, b)
        torch.testing.assert_close(sums, expected + 1, rtol=0.005, atol=0)
        if products.PackedWeight.is_possible(b):
            assert torch.equal(
                products.PackedWeight(b.T.contiguous()).linear(a.contiguous(), None), expected.bfloat16()
            )


@each_dtype
def test_a_nan_is_not_lost(dtype):
    x = torch.ones(3, 40, dtype=dtype)
    x[1, 17] = torch.nan
    heads = x.view(3, 1, 40)
    outputs = [
        operators.SwiGLU.apply(x),
        operators.rms_norm(x, x[0], 0.1),
        tree_attention(heads, heads, heads, TilePlan([Tree(3)], None, torch.device("cpu")), 1.0),
        head.logprobs_and_entropy(x, torch.ones(5, 40, dtype=dtype), torch.zeros(3).long(), 5, 1.0)[0],
    ]
    assert all(output[1].isnan().any() for output in outputs)


def test_start_up_finds_a_wrong_backward_kernel(job, monkeypatch):
    backward = kernels.attend_backward

    def wrong(grad, *rest):
        return backward(grad * (1.2 if grad.dtype == torch.bfloat16 else 1), *rest)

    monkeypatch.setattr(native, "library", lambda: None)
    check_attention()
    monkeypatch.setattr(kernels, "attend_backward", wrong)
    with pytest.raises(RunError, match="does not agree with float32"):
        job.train("model.dtype=bfloat16")


GROUPS = st.lists(
    st.tuples(st.integers(1, 30), st.lists(st.integers(1, 30), min_size=1, max_size=5)), max_size=8
)


def episodes_of(groups):
    ids = iter(range(1, 10**6))
    prompts = [Prompt([next(ids) for _ in range(length)]) for length, _ in groups]
    return [
        Episode(p, [next(ids) for _ in range(n)])
        for p, (_, own) in zip(prompts, groups, strict=True)
        for n in own
    ]


@given(GROUPS, st.integers(1, 8))
def test_a_pack_predicts_each_token_from_the_one_before(groups, multiple):
    episodes = episodes_of(groups)
    packed = pack(episodes, multiple)
    assert packed.tokens[packed.sources].tolist() == [
        t for e in episodes for t in [e.prompt.ids[-1], *e.response_ids[:-1]]
    ]
    assert packed.positions[packed.sources].tolist() == [
        len(e.prompt.ids) - 1 + n for e in episodes for n in range(len(e.response_ids))
    ]
    real = packed.tokens[packed.tokens > 0].tolist()
    assert len(real) == len(set(real))  # a prompt is there once
    assert len(packed.tokens) % multiple == 0 and len(packed.tokens) - len(real) <= multiple


@given(GROUPS, st.integers(1, 4), st.integers(1, 200), st.integers(1, 3))
def test_a_plan_holds_each_episode_once_within_the_budget(groups, replicas, budget, multiple):
    episodes = episodes_of(groups)
    shares = plan(episodes, replicas, budget, multiple)
    assert sorted(id(e) for share in shares for batch in share for e in batch) == sorted(map(id, episodes))
    assert (
        len(shares) == replicas
        and len({len(share) for share in shares}) == 1
        and len(shares[0]) % multiple == 0
    )
    for batch in (batch for share in shares for batch in share if len(batch) > 1):
        assert len(pack(batch).tokens) <= budget


def test_replicas_get_equal_work():
    shares = plan(episodes_of([(20 + n, [5 + 3 * n] * 4) for n in range(16)]), 2, 400)
    loads = [sum(tokens([e]) for batch in share for e in batch) for share in shares]
    assert max(loads) < 1.05 * min(loads)


@pytest.mark.slow
def test_a_machine_without_a_compiler_trains_alike(job):
    job.start("trainer.steps=2", name="plain", env={"CXX": "no-such-compiler"}).finish()
    assert job.run("plain").column("actor/grad_norm") == pytest.approx(
        job.train("trainer.steps=2").column("actor/grad_norm"), rel=1e-3
    )
