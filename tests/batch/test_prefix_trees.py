"""Packs and plans of random episodes, against those episodes' sequences written out one by one."""

import math
import random
import time

import numpy
import pytest
import torch
from branching import contexts, random_episodes

from archspan.batch.episode import Branch, Episode, Prompt
from archspan.batch.pack import MASKED, pack, text_positions
from archspan.batch.planning import plan
from archspan.batch.size import MIN_SHARED, Size
from archspan.errors import UserError
from archspan.ops.attention import Plan, Tree
from archspan.ops.attention.trees import nodes

IMAGE = 5


class Vision:
    placeholder = IMAGE
    positions = staticmethod(text_positions)


def paths(packed):
    """For each token of the pack, the indices of all that it sees, itself included."""
    found = []
    for node in nodes(packed.trees):
        ancestors = [index for run in node.ancestors for index in run]
        found += [[*ancestors, *range(node.start, index + 1)] for index in node.tokens]
    return found


@pytest.mark.parametrize("seed", range(40))
def test_each_token_is_predicted_from_its_own_context(seed):
    episodes, multiple = random_episodes(random.Random(seed)), 1 + seed % 8
    packed = pack(episodes, multiple)
    seen, tokens, positions = paths(packed), packed.tokens.numpy(), packed.positions.numpy()
    assert len(seen) == len(tokens) and len(tokens) % multiple == 0
    assert packed.targets.tolist() == [token for episode in episodes for token in episode.response_ids]
    expected = [
        pair for episode in episodes for pair in zip(contexts(episode), episode.response_mask, strict=True)
    ]
    for source, (context, is_trained) in zip(packed.sources.tolist(), expected, strict=True):
        if is_trained:
            assert tokens[seen[source]].tolist() == context
            assert positions[seen[source]].tolist() == [*range(len(context))]
        else:
            assert source == MASKED


@pytest.mark.parametrize("seed", range(10))
def test_the_last_token_is_scored_in_its_own_context(seed):
    episodes = [*random_episodes(random.Random(seed)), Episode(Prompt([1, 2, 3]), [])]
    packed = pack(episodes, score_last=True)
    seen = paths(packed)
    expected = [[*contexts(episode)[-1], episode.response_ids[-1]] for episode in episodes[:-1]]
    assert [packed.tokens[seen[source]].tolist() for source in packed.sources] == [*expected, [1, 2, 3]]


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_holds_each_episode_once_and_no_pack_exceeds_the_budget(seed):
    rng = random.Random(seed)
    shared_up_to = 300 if seed % 5 == 0 else math.inf
    episodes = random_episodes(rng, prompts=12, branches=0 if seed % 5 == 0 else 3)
    replicas, budget, multiple = rng.randint(1, 4), rng.randint(1, 2500), rng.randint(1, 3)
    shares = plan(
        [episode.size() for episode in episodes], replicas, budget, multiple, shared_up_to=shared_up_to
    )
    batches = [batch for share in shares for batch in share]
    assert sorted(index for batch in batches for index in batch) == [*range(len(episodes))]
    assert [len(share) for share in shares] == [len(shares[0])] * replicas and len(shares[0]) % multiple == 0
    for batch in batches:
        packed = pack([episodes[index] for index in batch], shared_up_to=shared_up_to, score_last=True)
        assert len(batch) == 1 or len(packed.tokens) <= budget


def test_a_size_has_the_longest_sequence():
    for episode in random_episodes(random.Random(0), prompts=30):
        longest = max(len(episode.prompt.ids), *(len(context) + 1 for context in contexts(episode)))
        assert episode.size().longest_sequence == longest


def test_long_runs_are_shared_and_short_ones_only_within_a_prompt():
    def trees(length):
        prompts = [Prompt([*range(length), 1000 + n]) for n in range(2)]
        return pack([Episode(prompt, [7, 7, n, 0]) for prompt in prompts for n in (1, 2)]).trees

    responses = (Tree(3), Tree(3))
    assert trees(MIN_SHARED) == [Tree(MIN_SHARED, (Tree(1, responses),) * 2)]
    assert trees(MIN_SHARED - 1) == [Tree(MIN_SHARED, responses)] * 2


def test_a_sequence_past_the_rope_threshold_shares_nothing():
    prompt = Prompt(range(100))
    episodes = [Episode(prompt, range(n, n + length)) for n, length in enumerate((5, 30, 6))]
    assert [tree.size for tree in pack(episodes, shared_up_to=110).trees] == [109, 130]
    with pytest.raises(UserError, match="cannot have branches"):
        pack([Episode(prompt, range(30), branches=[(20, 3)])], shared_up_to=110)


def test_a_prompt_that_overlaps_its_response():
    packed = pack(
        [Episode(Prompt([1, 2, 3, 4, 5]), [3, 4], overlap=3), Episode(Prompt([6, 7]), [7, 8, 9], overlap=1)]
    )
    assert packed.tokens.tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert packed.tokens[packed.sources].tolist() == [2, 3, 6, 7, 8]


def pictured(shade, question):
    return Prompt([*range(100, 200), *[IMAGE] * 4, question], {"pixels": torch.full((4,), shade)})


def test_images_are_shared_only_if_they_are_the_same():
    prompts = [pictured(0.0, 10), pictured(1.0, 10), pictured(0.0, 11)]
    packed = pack([Episode(prompt, [IMAGE, 1]) for prompt in prompts], vision=Vision())
    assert packed.trees == [Tree(100, (Tree(4, (Tree(1, (Tree(1),)),) * 2), Tree(5, (Tree(1),))))]
    assert [image.images_hash for image in packed.images] == [own.images_hash for own in prompts[:2]]
    assert packed.tokens[packed.is_image].tolist() == [IMAGE] * 8
    assert len({prompt.content_hash for prompt in prompts}) == 3


def test_a_branch_cannot_cut_an_image():
    with pytest.raises(UserError, match="cuts an image"):
        pack([Episode(pictured(0.0, 10), [1, 2], branches=[Branch(1, 101)])], vision=Vision())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"branches": [(3, 0)]}, "inside the response"),
        ({"branches": [(1, 0), (1, 1)]}, "after the branch before"),
        ({"branches": [(1, 3)]}, "an earlier token"),
        ({"branches": [(1, -1)]}, "mask must be 0"),
        ({"branches": [(1, 0)], "overlap": 1}, "cannot have branches"),
        ({"response_mask": [1]}, "response_mask has the shape"),
        ({"per_token": {"teacher": [0.5]}}, "teacher has the shape"),
    ],
)
def test_a_malformed_episode_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Episode(Prompt([1, 2]), [3, 4, 5], **fields)


def test_an_agent_that_forks_at_each_turn():
    """Each turn's reasoning is dropped from the context of the next."""
    turns, prompt = 2000, Prompt([1, 2, 3])
    branches = [Branch(10 * turn, 3 + 10 * turn - 6) for turn in range(1, turns)]
    packed = pack([Episode(prompt, range(10, 10 + 10 * turns), branches=branches)])
    assert len(packed.tokens) == 3 + 9 * turns and packed.trees[0].depth == 3 + 5 * turns + 4
    calls = Plan(packed.trees, None, torch.device("cpu")).calls(with_dense=False)
    assert len(calls) <= 2 + math.log2(turns)
    assert sum(sum(call.key_lengths) for call in calls) <= len(packed.tokens) * math.log2(turns)


@pytest.mark.parametrize("replicas", [1, 2])
def test_prompts_with_one_system_prompt_are_planned_together(replicas):
    rng = numpy.random.default_rng(0)
    systems = rng.integers(1000, size=(4, 1024))
    prompts = [Prompt([*systems[n % 4], *rng.integers(1000, size=20)]) for n in range(32)]
    episodes = [Episode(prompt, rng.integers(1000, size=30)) for prompt in prompts]
    shares = plan([episode.size() for episode in episodes], replicas, 2000)
    assert [len(share) for share in shares] == [4 // replicas] * replicas
    for batch in (batch for share in shares for batch in share):
        assert len(pack([episodes[index] for index in batch]).tokens) == 1024 + 8 * 49


@pytest.mark.parametrize("systems", [1, 7])
def test_a_real_step_is_planned_in_under_a_second(systems):
    rng, sizes = random.Random(0), []
    for index in range(8192):
        prompt, length = index // 16, rng.randint(1000, 18_000)
        sizes.append(Size(length, length, 2100, 2100 + length, prompt, (prompt % systems,) * 9))
    started = time.process_time()
    shares = plan(sizes, 8, 32_768)
    assert time.process_time() - started < 1
    loads = [sum(sizes[index].response_tokens for batch in share for index in batch) for share in shares]
    assert max(loads) < 1.02 * min(loads)
