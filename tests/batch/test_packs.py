"""How episodes become micro-batches and packs, and a pack's attention becomes kernel calls."""

import random
from unittest import mock

import pytest
import torch
from formulas import random_trees, seen_keys
from hypothesis import given
from hypothesis import strategies as st

from archspan.batch.episode import Episode, Prompt
from archspan.batch.pack import pack
from archspan.batch.planning import plan
from archspan.ops.attention import Plan, Tree
from archspan.ops.attention.trees import CHUNKS_A_RANK, balanced_spans, indices, positions, visibility

CPU = torch.device("cpu")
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


def planned(episodes, *arguments):
    shares = plan([episode.size() for episode in episodes], *arguments)
    return [[[episodes[index] for index in batch] for batch in share] for share in shares]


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
    shares = planned(episodes, replicas, budget, multiple)
    assert sorted(id(e) for share in shares for batch in share for e in batch) == sorted(map(id, episodes))
    assert (
        len(shares) == replicas
        and len({len(share) for share in shares}) == 1
        and len(shares[0]) % multiple == 0
    )
    for batch in (batch for share in shares for batch in share if len(batch) > 1):
        assert len(pack(batch).tokens) <= budget


def test_replicas_get_equal_work():
    shares = planned(episodes_of([(20 + n, [5 + 3 * n] * 4) for n in range(16)]), 2, 400)
    loads = [sum(e.longest_sequence() for batch in share for e in batch) for share in shares]
    assert max(loads) < 1.05 * min(loads)


def filled(trees, ranks):
    return [*trees, Tree(1 + (-1 - sum(tree.size for tree in trees)) % (ranks * CHUNKS_A_RANK))]


def computed_pairs(calls, queries, keys):
    """How often each pair is scored, by the kernels' own rule: a causal block is aligned at its end."""
    counts = torch.zeros(queries, keys, dtype=torch.long)
    for call in calls:
        rows = torch.arange(queries)[call.queries]
        assert len(rows.unique()) == len(rows)
        blocks = rows.split(call.query_lengths), torch.arange(keys)[call.keys].split(call.key_lengths)
        for own, read in zip(*blocks, strict=True):
            distance = torch.arange(len(own))[:, None] + len(read) - len(own) - torch.arange(len(read))
            scored = (distance >= 0) & (distance < (call.window or keys)) | (not call.causal)
            assert scored.any(1).all()
            if call.dense and call.causal:  # cuDNN aligns at the start
                assert len(own) == len(read)
            counts.index_put_((own[:, None], read), scored.long(), accumulate=True)
    return counts


@pytest.mark.parametrize("with_dense", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("window", [None, 1, 7, 45])
@mock.patch.multiple("archspan.ops.attention.plan", DENSE_QUERIES=12, DENSE_KEYS=8)
def test_the_calls_cover_each_visible_pair_once(window, ranks, with_dense):
    for seed in range(25):
        trees = filled(random_trees(random.Random(seed), depth=1 + seed % 4, longest=25), ranks)
        seen, shares = seen_keys(trees, window), balanced_spans(trees, ranks, [window])
        assert torch.equal(visibility(trees, window), seen)
        assert sorted(token for spans in shares for span in spans for token in span) == [*range(len(seen))]
        for spans in shares:
            held, calls = indices(spans), Plan(trees, window, CPU, spans).calls(with_dense)
            assert len(held) == len(seen) // ranks
            assert torch.equal(computed_pairs(calls, len(held), len(seen)), seen[held].long()), seed
            # The first result for a query is stored, and later ones are merged into it.
            first = [torch.arange(len(held))[call.queries] for call in calls if call.causal]
            assert torch.cat(first).sort().values.tolist() == [*range(len(held))]
            assert all(call.causal for call in calls[: len(first)])


def group(prompt, responses):
    return Tree(prompt, tuple(map(Tree, responses)))


PACKS = {
    "one long response": [group(512, [15_872])],
    "a group on a long prompt": [group(4096, [300 + 60 * n for n in range(16)])],
    "many short responses": [group(100 + n, [40 + 7 * k for k in range(8)]) for n in range(24)],
    "uneven responses": [group(700, [9000, 300, 2500, 120]), group(300, [1500, 4000])],
    "two long sequences": [Tree(20_000), Tree(11_000)],
}


@pytest.mark.parametrize("name", PACKS)
def test_a_layer_makes_few_calls(name):
    assert len(Plan(PACKS[name], None, CPU).calls(with_dense=False)) <= 2
    assert len(Plan(PACKS[name], 128, CPU).calls(with_dense=False)) <= 2
    assert len(Plan(PACKS[name], None, CPU).calls(with_dense=True)) <= 6


@pytest.mark.parametrize("windows", [[None], [None, 1024, 1024]], ids=str)
@pytest.mark.parametrize("name", PACKS)
def test_context_ranks_get_equal_attention(name, windows):
    trees = filled(PACKS[name], 8)
    keys_seen = positions(trees) + 1
    work = sum(keys_seen.clamp(max=window or 10**9) for window in windows)
    loads = [work[indices(spans)].sum().item() for spans in balanced_spans(trees, 8, windows)]
    assert max(loads) <= 1.1 * sum(loads) / 8
