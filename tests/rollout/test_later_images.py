"""Images that come after the prompt, against transformers' own processors and models."""

import base64
import io
import json
from dataclasses import replace

import numpy
import oracle
import pytest
import tiny
import torch
import transformers
from branching import contexts
from engine.test_plain_sequences import write_image_text
from PIL import Image
from support import CP2, SMOLVLM, TP2, flags

from archspan.batch.episode import Branch, Episode, Prompt
from archspan.bridge.folder import locate
from archspan.chat import Turn
from archspan.config.schema import DataConfig
from archspan.data.encoder import Encoder
from archspan.data.later_messages import later_messages
from archspan.errors import UserError
from archspan.modeling.own_inputs import joined_images
from archspan.report.episodes import sample_episodes
from archspan.rollout.request import Completion
from archspan.rollout.trajectory import Trajectory

from .test_backends import SERVERS, choose, write_model

# Two of its branches have the same ids around other pixels, and it meets a picture in several contexts.
AGENT = """
import numpy
from PIL import Image

def noise(seed, height, width):
    pixels = numpy.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=numpy.uint8)
    return {"type": "image", "image": Image.fromarray(pixels)}

def said(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}

async def agent(conversation):
    first = await conversation.generate(3)
    own, common, tall = noise(first.ids[0], 16, 24), noise(1000, 16, 24), noise(1001, 32, 16)
    assert conversation.observe([said("tool", "seen", own)])
    await conversation.generate(3)
    assert conversation.observe([said("user", tall, "and", own)])
    await conversation.generate(3)
    for part in (own, common):
        assert conversation.rewrite([*conversation.messages, said("assistant", "so"), said("user", part)])
        await conversation.generate(2)
    assert conversation.rewrite([said("user", common), said("assistant", "so"), *conversation.messages])
    await conversation.generate(2)
"""

# The same turns through the gateway.
CLIENT = (
    AGENT.partition("async def")[0]
    + """
import base64, io, openai

def as_url(part):
    part["image"].save(png := io.BytesIO(), "PNG")
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()}}

async def agent(conversation):
    async with openai.AsyncOpenAI(base_url=conversation.base_url, api_key=conversation.api_key) as client:
        async def ask(messages):
            answer = await client.chat.completions.create(model="any", messages=messages, max_tokens=3)
            return [*messages, answer.choices[0].message]

        opening = [said("system", "look"), *conversation.messages]
        chat = await ask(opening)
        seed = int(conversation.episode().response_ids[0])
        own, common, tall = map(as_url, (noise(seed, 16, 24), noise(1000, 16, 24), noise(1001, 32, 16)))
        chat = await ask([*chat, said("user", "seen", own)])
        await ask([*chat, said("user", tall, "and", own)])
        for part in (own, common):
            await ask([*conversation.messages, said("assistant", "so"), said("user", part)])
        await ask([said("user", common), said("assistant", "so"), *conversation.messages])
"""
)


def noise(seed, size=(24, 16)):
    pixels = numpy.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=numpy.uint8)
    return Image.fromarray(pixels)


def said(role, *parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": role, "content": content}


def shown(picture):
    return {"type": "image", "image": picture}


def as_url(picture):
    picture.save(png := io.BytesIO(), "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:;base64,{base64.b64encode(png.getvalue()).decode()}"},
    }


def turns_of(saved):
    """Each run of sampled tokens, after its own context."""
    branches = [Branch(**branch) for branch in saved["branches"]]
    before = contexts(
        Episode(Prompt(saved["prompt_ids"]), saved["response_ids"], saved["response_mask"], 0, branches)
    )
    edges = numpy.flatnonzero(numpy.diff([0, *saved["response_mask"], 0])).reshape(-1, 2)
    return [
        {"prompt_ids": before[start], "response_ids": saved["response_ids"][start:stop]}
        for start, stop in edges
    ]


def assert_step(job, source, *overrides, agent=AGENT):
    noise(2000).save(job.folder / "row.png")
    job.rows([{"prompt": "<image> a", "images": ["row.png"], "answer": "1"}, {"prompt": "b", "answer": "2"}])
    run = job.train(
        f"model.path={source}",
        f"rollout.agent={job.file('agent.py', agent)}",
        "rollout.max_new_tokens=1500",
        "trainer.prompts_per_step=2",
        *oracle.PLAIN_DESCENT,
        *overrides,
    )
    model, episodes = oracle.load(source), run.episodes()
    processor = transformers.AutoProcessor.from_pretrained(source).image_processor
    tokens = sum(sum(episode["response_mask"]) for episode in episodes)
    for episode, advantage in zip(episodes, oracle.grpo_advantages(episodes), strict=True):
        row = [noise(2000)] if episode["row"] == 0 else []
        own, common, tall = noise(episode["response_ids"][0]), noise(1000), noise(1001, (16, 32))
        shown_in_turns = [
            row,
            [*row, own],
            [*row, own, tall, own],
            [*row, own],
            [*row, common],
            [common, *row],
        ]
        expected = []
        for turn, pictures in zip(turns_of(episode), shown_in_turns, strict=True):
            inputs = dict(processor(pictures, return_tensors="pt")) if pictures else {}
            for name in ("num_crops", "num_soft_tokens_per_image"):
                inputs.pop(name, None)
            expected.append(oracle.logprobs(model, turn, **inputs))
        logprobs, kept = torch.cat(expected), torch.tensor(episode["response_mask"]) > 0
        for recorded in filter(None, (episode["logprobs"], episode["rollout_logprobs"])):
            torch.testing.assert_close(torch.tensor(recorded)[kept], logprobs, atol=1e-4, rtol=0)
        (-advantage * logprobs.sum() / tokens).backward()
        # The row's image is shared with the prompt, but for the last chat, which has it elsewhere.
        assert agent is CLIENT or len(episode["response_images"]) == 6 + len(row)
        for image in episode["response_images"]:
            assert all((run.path / name).is_file() for name in image["images"])
    oracle.assert_descended(run, model)
    report = sample_episodes(run.path, 1 << 26)
    assert all(report["images"][name] for name in report["steps"][1][0]["responses"][0]["images"])
    return run


def write_long(name, folder):
    """With room for the episodes."""
    if name == "LlavaNext":
        write_image_text(name, folder)
    else:
        tiny.write(name, folder)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 2048
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("qwen3-vl", "megatron"),
        ("gemma3-vision", "megatron"),
        slow("qwen3-vl", "fsdp"),
        slow("gemma3-vision", "fsdp"),
        slow("gemma4-moe", "megatron"),
        slow("qwen3.5-vl", "megatron"),
        slow("LlavaNext", "fsdp"),
    ],
)
def test_a_step_is_that_of_each_turn_with_its_own_images(job, name, backend):
    assert_step(job, write_long(name, job.folder / "source"), f"engine.backend={backend}")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), [("gemma3-vision", CP2), ("qwen3-vl", TP2)], ids=str)
def test_a_step_on_two_ranks(job, shared_ranks, name, layout):
    assert_step(job, write_long(name, job.folder / "source"), *flags(layout))


@pytest.mark.slow
def test_a_step_through_the_gateway(job):
    assert_step(job, write_long("qwen3-vl", job.folder / "source"), agent=CLIENT)


@pytest.mark.slow
def test_the_reference_sees_them_too(job):
    """It has the actor's weights, so only other inputs could give a KL."""
    run = assert_step(job, write_long("qwen3-vl", job.folder / "source"), "algorithm.kl_coef=1")
    assert abs(run.column("actor/kl")[0]) < 1e-6


@pytest.mark.parametrize("backend", SERVERS)
def test_a_step_on_a_server(job, backend):
    assert_step(job, write_model("vision", job), *choose(backend))


def encoder_of(folder, **settings):
    return Encoder(folder, DataConfig(train="unused", **settings), sees_images=True)


def row_of(encoder, messages, pictures):
    text = encoder.chat.prompt(messages, {}).text
    marked, (ids, inputs) = encoder.tokenize([text])[0], encoder.with_images(text, pictures)
    added = len(ids) - len(marked)
    return Prompt(ids, inputs, 0, messages, pictures=pictures, unexpanded=marked, added_by_images=added)


def assert_as_the_processor_has_it(encoder, context, pictures):
    marked = encoder.decode(context.ids_with_marks(), special=True)
    ids, inputs = encoder.with_images(marked, pictures)
    assert context.ids.tolist() == ids
    assert [own.tobytes() for own in context.pictures] == [own.tobytes() for own in pictures]
    placed = context.placed_images(encoder.model_config.image_token_id)
    torch.testing.assert_close(joined_images([image.content.images for image in placed]), inputs)
    for image in placed:
        assert context.ids[image.start : image.stop].tolist() == image.content.ids.tolist()


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3-vision", "gemma4-moe"])
def test_a_context_is_what_the_processor_makes_of_the_whole_chat(model, name):
    encoder, pictures = encoder_of(model(name)), [noise(0), noise(1, (16, 40)), noise(2), noise(3)]
    bare = {"type": "image"}
    row = row_of(encoder, [said("user", bare, "or", bare, "?")], pictures[:2])
    added = [
        said("tool", "<|image_pad|><|vision_start|>", as_url(pictures[2])),
        said("user", shown(pictures[3])),
    ]
    assert_as_the_processor_has_it(
        encoder, row.joined(later_messages(encoder).continuation(row, Turn(""), 2, added)), pictures
    )

    resent = said("user", as_url(pictures[0]), "or", as_url(pictures[1]), "?")
    for first in (row.messages[0], resent):
        context = later_messages(encoder).rewritten(row, [first, said("assistant", "<|image_pad|>"), *added])
        assert_as_the_processor_has_it(encoder, context, pictures)
        assert context.shared_with(row) == row.shared_with(context) == len(row.ids)

    unshared = later_messages(encoder).rewritten(replace(row, images={}), row.messages)
    assert_as_the_processor_has_it(encoder, unshared, pictures[:2])

    other = later_messages(encoder).rewritten(
        row, [said("user", shown(pictures[2]), "or", shown(pictures[1]), "?")]
    )
    assert other.ids.tolist() == row.ids.tolist()
    assert other.shared_with(row) == row.shared_with(other) == other.later_images[0].start


@pytest.mark.slow
def test_the_real_smolvlm_gets_its_processors_tiles():
    encoder = encoder_of(locate(SMOLVLM), processor_kwargs={"size": {"longest_edge": 1024}})
    pictures = [noise(0, (300, 100)), noise(1, (200, 200)), noise(2, (100, 300))]
    row = row_of(encoder, [said("user", {"type": "image"}, "?")], pictures[:1])
    added = [said("user", shown(pictures[1]), "and", shown(pictures[2]))]
    observed = row.joined(later_messages(encoder).continuation(row, Turn(""), None, added))
    for context in (
        observed,
        later_messages(encoder).rewritten(row, [*row.messages, said("assistant", "so"), *added]),
    ):
        ids, inputs = encoder.with_images(encoder.decode(context.ids_with_marks(), special=True), pictures)
        placed = context.placed_images(encoder.model_config.image_token_id)
        tiles = torch.cat([image.content.images["pixel_values"] for image in placed], dim=1)
        assert context.ids.tolist() == ids and tiles.equal(inputs["pixel_values"])
        assert context.shared_with(row) >= placed[0].stop


def test_the_rows_images_join_an_episode_whose_first_context_lacks_them(model):
    encoder = encoder_of(model("qwen3-vl"))
    row = row_of(encoder, [said("user", {"type": "image"}, "?")], [noise(0)])
    first = later_messages(encoder).rewritten(row, [said("user", "plan")])
    trajectory = Trajectory(first)
    for context in (first, later_messages(encoder).rewritten(row, row.messages)):
        trajectory.add(context, Completion([9], [0.0]))
    assert [image.content.images_hash for image in trajectory.episode().images] == [row.images_hash]


def test_a_picture_that_comes_again_is_held_once(model):
    encoder = encoder_of(model("qwen3-vl"))
    first, second = (
        later_messages(encoder).rewritten(Prompt([]), [said("user", as_url(noise(0)))]) for _ in range(2)
    )
    assert first.later_images[0].content is second.later_images[0].content
    del first, second
    assert not later_messages(encoder)._contents and not later_messages(encoder)._descriptions


def test_what_the_model_would_not_see_is_refused(model):
    encoder = encoder_of(model("qwen3-vl"), max_image_pixels=1000)
    large = noise(0, (40, 40))
    for part, message in [
        (shown(large), "data.max_image_pixels"),
        (as_url(large), "data.max_image_pixels"),
        (shown(b"not an image"), "is broken"),
        (shown("picture.png"), "Give a data: URL"),
        ({"type": "image"}, "without an image"),
        ({"type": "input_audio"}, "only text and images"),
    ]:
        with pytest.raises(UserError, match=message):
            later_messages(encoder).continuation(Prompt([]), Turn(""), 2, [said("user", part)])
    text_only = Encoder(model("qwen3"), DataConfig(train="unused"))
    with pytest.raises(UserError, match="text model"):
        later_messages(text_only).rewritten(Prompt([]), [said("user", shown(noise(0)))])
