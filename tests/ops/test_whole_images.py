"""Image tokens that see each other in both directions, against one plain sequence at a time."""

import random

import pytest
import torch
from torch.nn import functional

from archspan.batch.episode import Episode, Prompt
from archspan.batch.pack import pack, text_positions
from archspan.ops.attention import Plan, Scoring, Tree, attention
from archspan.ops.attention.trees import indices, nodes

CPU = torch.device("cpu")


def plain(query, key, value, trees, images, window):
    image_of = torch.full((len(query),), -1)
    for number, image in enumerate(images):
        image_of[image.start : image.stop] = number
    parts = []
    for node in nodes(trees):
        path = indices([*node.ancestors, node.tokens])
        distance = torch.arange(len(path))[:, None] - torch.arange(len(path))
        same_image = (image_of[path, None] == image_of[path]) & (image_of[path] >= 0)
        seen = ((distance >= 0) | same_image) & (distance < (window or len(path)))
        inputs = (tensor[path].transpose(0, 1) for tensor in (query, key, value))
        out = functional.scaled_dot_product_attention(*inputs, seen, scale=0.4, enable_gqa=True)
        parts.append(out.transpose(0, 1)[-node.tree.length :])
    return torch.cat(parts)


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("seed", range(8))
def test_any_rank_gets_its_rows_of_the_plain_result(seed, window):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    trees = [Tree(rng.randint(2, 30), (Tree(12), Tree(rng.randint(2, 20)))) for _ in range(2)]
    images = []
    for node in nodes(trees):
        start, stop = sorted(rng.sample(range(node.start, node.tokens.stop + 1), 2))
        images.append(range(start, stop))
    size = sum(tree.size for tree in trees)
    cuts = sorted(rng.sample(range(size + 1), 6))
    spans = list(map(range, cuts[::2], cuts[1::2])) if seed else [range(size)]
    leaves = [torch.randn(size, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    query, key, value = leaves
    plan = Plan(trees, window, CPU, spans, images)
    found = attention(query[indices(spans)], key, value, plan, Scoring(0.4))
    expected = plain(*leaves, trees, images, window)[indices(spans)]
    grad = torch.randn_like(found)
    ours, theirs = ([out, *torch.autograd.grad(out, leaves, grad)] for out in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def test_neighbours_in_a_pack_are_not_one_image():
    class Vision:
        placeholder, positions = 5, staticmethod(text_positions)

    prompts = [Prompt([5, 5, 9, 5, 5, 5], {"pixel_values": torch.full((1,), shade)}) for shade in (0.0, 1.0)]
    packed = pack([Episode(prompt, [7]) for prompt in prompts], vision=Vision())
    assert packed.image_runs == [range(2), range(3, 6), range(6, 8), range(9, 12)]
