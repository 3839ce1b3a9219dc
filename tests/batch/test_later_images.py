"""Packs and plain rows of random episodes with images in their responses, against each sequence written out."""

import random

import numpy
import pytest
import torch

from archspan.batch.episode import Branch, Episode, PlacedImage, Prompt
from archspan.batch.pack import pack
from archspan.batch.plain import rows_of
from archspan.batch.planning import plan
from archspan.errors import UserError
from archspan.modeling.own_inputs import joined_images

from .test_prefix_trees import IMAGE, paths

# With and without text between the parts of an image, and with no token around it.
SHAPES = ([IMAGE], [IMAGE] * 4, [IMAGE, IMAGE, 9, IMAGE])


def inputs(shade, ids):
    """A feature for each placeholder."""
    return {"pixels": shade * 10 + torch.arange(1, ids.count(IMAGE) + 1)}


def positions_of(sequence):
    """On the second axis, all of a run of placeholders of one image have one position, and take up only that."""
    found, position = [], -1
    for index, (_, feature) in enumerate(sequence):
        position += not (feature % 10 > 1 and sequence[index - 1][1])
        found.append(position)
    return found


def with_features(ids, features):
    remaining = iter(features)
    pairs = [(token, next(remaining) if token == IMAGE else 0) for token in ids]
    assert next(remaining, None) is None
    return pairs


class Vision:
    placeholder = IMAGE

    @staticmethod
    def positions(prompt):
        features = prompt.images["pixels"].tolist() if prompt.images else []
        return torch.tensor(positions_of(with_features(prompt.ids.tolist(), features))).expand(3, -1)


def random_episode(rng, prompt):
    """And for each trained token, its context as pairs of an id and a feature."""
    opening = with_features(prompt.ids.tolist(), prompt.images["pixels"].tolist() if prompt.images else [])
    ids, mask, images, branches, expected = [], [], [], [], {}
    context, forks = opening, [(-1, []), (0, opening[:1]), (len(opening) - 1, opening)]
    for _ in range(rng.randint(1, 7)):
        if rng.random() < 0.3:
            parent, context = rng.choice(forks)
            branches.append(Branch(len(ids), parent))
        if is_image := rng.random() < 0.5:
            own = rng.choice(SHAPES)
            content = Prompt(own, inputs(rng.randrange(2), own))
            images.append(PlacedImage(len(ids), content, content.content_hash))
            added = with_features(own, content.images["pixels"].tolist())
        else:
            added = [(rng.choice([1, 1, 1, 2]), 0)] * rng.choice([1, 2, 70])
        for pair in added:
            mask.append(not is_image and bool(context))
            if mask[-1]:
                expected[len(ids)] = context
            ids.append(pair[0])
            context = [*context, pair]
        forks.append((len(opening) + len(ids) - 1, context))
    return Episode(prompt, ids, mask, branches=branches, images=tuple(images)), expected


def random_episodes(seed):
    rng, own = random.Random(seed), [1, *SHAPES[1], 1]
    prompts = [Prompt([1, 1]), *(Prompt(own, inputs(shade, own)) for shade in range(2))]
    return zip(*(random_episode(rng, rng.choice(prompts)) for _ in range(12)), strict=True)


@pytest.mark.parametrize("seed", range(30))
def test_in_a_pack_each_token_sees_its_own_pixels_at_their_positions(seed):
    episodes, contexts = random_episodes(seed)
    packed = pack(episodes, 1 + seed % 4, Vision())
    features = joined_images([image.images for image in packed.images])["pixels"].tolist()
    row, seen, first = with_features(packed.tokens.tolist(), features), paths(packed), 0
    for episode, expected in zip(episodes, contexts, strict=True):
        for index, context in expected.items():
            path = seen[packed.sources[first + index]]
            assert [row[place] for place in path] == context
            assert packed.positions[:, path].tolist() == [positions_of(context)] * 3
        first += len(episode.response_ids)

    assert [place for run in packed.image_runs for place in run] == numpy.flatnonzero(
        packed.is_image
    ).tolist()
    for run in packed.image_runs:
        assert seen[run[-1]][-len(run) :] == list(run)
        assert row[run[0]][1] % 10 == 1 or row[run[0] - 1][0] == 9
        assert [row[place][1] - row[run[0]][1] for place in run] == list(range(len(run)))


@pytest.mark.parametrize("seed", range(30))
def test_in_a_plain_row_each_token_sees_its_own_pixels(seed):
    for episode, expected in zip(*random_episodes(seed), strict=True):
        found = {}
        for row in rows_of(episode, IMAGE):
            shown = [image.content.images for image in row.images.later_images] if row.images else []
            pairs = with_features(row.ids.tolist(), joined_images(shown)["pixels"].tolist() if shown else [])
            found |= {
                output: pairs[: source + 1] for output, source in zip(row.outputs, row.sources, strict=True)
            }
        assert found == expected


@pytest.mark.parametrize("seed", range(10))
def test_a_planned_pack_keeps_to_its_budget(seed):
    episodes, _ = random_episodes(seed)
    budget = max(len(episode.prompt.ids) + len(episode.response_ids) for episode in episodes)
    for indices in plan([episode.size() for episode in episodes], 1, budget)[0]:
        assert len(pack([episodes[index] for index in indices], vision=Vision()).tokens) <= budget


def shown(shade, prompt, **fields):
    content = Prompt(SHAPES[1], inputs(shade, SHAPES[1]))
    image = PlacedImage(1, content, content.content_hash)
    fields = {"response_mask": [1, 0, 0, 0, 0, 1, 1], "images": (image,)} | fields
    return Episode(prompt, [1, *SHAPES[1], 1, 1], **fields)


def test_equal_pixels_are_shared_and_others_are_not():
    prompt = Prompt([7, 8])
    packed = pack([shown(shade, prompt) for shade in (0, 1, 0)], vision=Vision())
    assert len(packed.images) == 2 and packed.tokens.tolist().count(7) == 1


def test_what_cannot_be_right_is_refused():
    prompt = Prompt([7, 8])
    with pytest.raises(UserError, match="text model"):
        pack([shown(0, prompt)])
    with pytest.raises(UserError, match="cuts an image"):
        pack([shown(0, prompt, branches=[Branch(6, 4)])], vision=Vision())
    with pytest.raises(ValueError, match="mask must be 0"):
        shown(0, prompt, response_mask=[1] * 7)
