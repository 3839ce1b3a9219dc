import base64
import http.server
import io
import threading
from unittest import mock

import oracle
import pytest
import tiny
import torch
import transformers
from PIL import Image
from support import CP2, DP2, ONE, PP2, SMOLVLM, TP2, flags, tensors

from archspan.bridge import AutoBridge, Episode, Prompt
from archspan.bridge.family import FAMILIES
from archspan.bridge.folder import locate
from archspan.config.schema import DataConfig
from archspan.data import images
from archspan.data.dataset import Dataset
from archspan.data.encoder import Encoder
from archspan.data.tasks import shapes
from archspan.errors import UserError
from archspan.modeling import tower_recompute

CONFIG = DataConfig(train="unused")
PICTURES = {0: ["a.png"], 1: [], 2: ["b.png", "a.png"], 3: ["black.png"], 4: ["white.png"]}


def encoded(picture, kind="PNG", **options):
    picture.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


@pytest.fixture
def pictured(job):
    for name, size in (("a", (24, 16)), ("b", (16, 32))):
        Image.effect_mandelbrot(size, (-2, -1, 1, 1), 40).convert("RGB").save(job.folder / f"{name}.png")
    for colour in ("black", "white"):
        Image.new("RGB", (16, 16), colour).save(job.folder / f"{colour}.png")
    job.rows(
        [
            {"prompt": "see " + "<image> " * len(own), "images": own, "answer": "x"}
            for own in PICTURES.values()
        ]
    )
    return job


def assert_step(pictured, run, folder):
    processor = transformers.AutoProcessor.from_pretrained(run.model)

    def inputs(episode):
        own = [Image.open(pictured.folder / name) for name in PICTURES[episode["row"]]]
        return dict(processor.image_processor(own, return_tensors="pt")) if own else {}

    oracle.assert_grpo_step(run, folder, inputs=inputs)


@pytest.mark.parametrize(
    ("name", "layout", "backend"),
    [
        ("qwen2.5-vl", ONE, "megatron"),
        ("qwen3-vl", TP2, "megatron"),
        ("qwen3-vl-moe", PP2, "megatron"),
        ("qwen3-vl", CP2, "megatron"),
        ("qwen2.5-vl", DP2, "megatron"),
        ("qwen3-vl", DP2, "fsdp"),
    ],
    ids=str,
)
def test_a_step_on_a_mixed_batch(pictured, model, shared_ranks, name, layout, backend):
    """With replicas, the budget leaves one of them a micro-batch without an image."""
    budget = f"engine.max_tokens_per_microbatch={70 if layout == DP2 else 4096}"
    recompute = f"engine.recompute={layout == CP2}"
    run = pictured.train(
        "trainer.prompts_per_step=5",
        budget,
        recompute,
        f"engine.backend={backend}",
        *flags(layout),
        *oracle.PLAIN_DESCENT,
        model=name,
    )
    assert_step(pictured, run, model(name))
    assert all(len(e["images"]) == len(PICTURES[e["row"]]) for e in run.episodes())


@pytest.mark.parametrize(("name", "backend"), [("qwen3-vl", "megatron"), ("qwen2.5-vl", "fsdp")])
def test_a_tower_that_is_recomputed_as_on_a_gpu_has_the_same_gradients(
    pictured, model, monkeypatch, name, backend
):
    for module in ("archspan.megatron.model", "archspan.engine.fsdp.units"):
        monkeypatch.setattr(f"{module}.recomputes_tower", lambda kind: True)
    with mock.patch.object(tower_recompute, "checkpoint", wraps=tower_recompute.checkpoint) as checkpoint:
        settings = ("trainer.prompts_per_step=5", f"engine.backend={backend}", *oracle.PLAIN_DESCENT)
        run = pictured.train(*settings, model=name)
    (layer,) = {type(call.args[0].__self__).__name__ for call in checkpoint.call_args_list}
    assert layer.endswith("VisionBlock")
    assert_step(pictured, run, model(name))


@pytest.mark.parametrize("architecture", [name for name, family in FAMILIES.items() if family.vision])
@pytest.mark.parametrize("output", ["logits", "logprobs", "values"])
def test_the_image_changes_every_kind_of_forward(model, architecture, output):
    name, *_ = [name for name, (own, _) in tiny.VISION.items() if own == architecture]
    bridge = AutoBridge.from_pretrained(model(name), value_head=output == "values")
    (chunk,) = bridge.load_model()
    if output == "values":
        torch.nn.init.normal_(chunk.score.weight)
    marks, inputs = bridge.blueprint.vision.example(1)
    other = inputs | {"pixel_values": -inputs["pixel_values"]}
    first, again, second = (
        chunk(chunk.pack([Episode(Prompt([*marks, 9], own), [10, 11])]), output)[output]
        for own in (inputs, inputs, other)
    )
    assert torch.equal(first, again) and (first - second).abs().max() > 0.01


def test_each_image_is_encoded_once_in_sampling_and_once_in_training(pictured, monkeypatch):
    calls, tower = [], transformers.models.qwen3_vl.modeling_qwen3_vl.Qwen3VLVisionModel
    forward = tower.forward
    monkeypatch.setattr(tower, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs))
    pictured.train("trainer.prompts_per_step=5", model="qwen3-vl")
    assert len(calls) == 2 * 4


def test_a_frozen_tower_stays_and_no_placeholder_is_sampled(pictured, model):
    run = pictured.train(
        "model.freeze_vision=true",
        "rollout.samples_per_prompt=40",
        "rollout.max_new_tokens=20",
        "rollout.temperature=50",
        model="qwen3-vl",
    )
    before, after = tensors(model("qwen3-vl")), tensors(run.model)
    assert {name for name in before if torch.equal(before[name], after[name])} == {
        name for name in before if "visual" in name
    }
    assert {token for episode in run.episodes() for token in episode["response_ids"]} & {3, 4, 5, 6} == {3, 4}


@pytest.mark.slow
def test_the_real_smolvlm_on_a_real_image():
    folder, config = (
        locate(SMOLVLM),
        DataConfig(train="unused", processor_kwargs={"size": {"longest_edge": 512}}),
    )
    picture, processor = (
        Image.open(io.BytesIO(next(shapes("val"))["images"][0]["bytes"])),
        transformers.AutoProcessor.from_pretrained(folder),
    )
    prompt = Dataset(["builtin:shapes/val"], "test", Encoder(folder, config, True)).prompt(0)
    text = processor.apply_chat_template(prompt.messages, add_generation_prompt=True)
    inputs = dict(processor(text=text, images=[picture], return_tensors="pt", **config.processor_kwargs))
    assert prompt.ids.tolist() == inputs["input_ids"][0].tolist()
    (chunk,), response = AutoBridge.from_pretrained(folder).load_model(), processor.tokenizer.encode(" 1.")
    with torch.no_grad():
        ours = chunk(chunk.pack([Episode(prompt, response)]))["logits"].cpu().log_softmax(-1)
        theirs = oracle.all_logprobs(
            oracle.load(folder),
            {"prompt_ids": prompt.ids.tolist(), "response_ids": response},
            pixel_values=inputs["pixel_values"],
        )
    torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=0)


def load(job, folder, rows, **options):
    config = DataConfig(train=str(job.rows(rows)), **options)
    return Dataset(config.train, "train", Encoder(folder, config, "vl" in folder.name))


def test_every_way_to_give_an_image(pictured, model):
    path = pictured.folder / "a.png"
    inline = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    text = {"type": "text", "text": "hi"}
    rows = [
        {"prompt": "<image>hi", "images": [own]}
        for own in (
            "a.png",
            str(path),
            path.as_uri(),
            inline,
            {"path": "a.png", "bytes": None},
            {"image": "a.png"},
        )
    ]
    for part, column in (
        ({"type": "image"}, ["a.png"]),
        ({"type": "image", "image": "a.png"}, []),
        ({"type": "image_url", "image_url": {"url": inline}}, []),
    ):
        rows.append({"prompt": [{"role": "user", "content": [part, text]}], "images": column})
    data = load(pictured, model("qwen3-vl"), rows)
    for prompt in map(data.prompt, range(len(rows))):
        assert prompt.ids.tolist() == data.prompt(0).ids.tolist()
        assert prompt.pictures[0].tobytes() == Image.open(path).tobytes()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image>", "images": ["gone.png"]}, "there is no image"),
        ({"prompt": "<image>", "images": ["cut.png"]}, "cannot be read|broken"),
        ({"prompt": "<image>", "images": ["job.yaml"]}, "broken"),
        ({"prompt": "<image><image>", "images": ["a.png"]}, "1 images for 2"),
        ({"prompt": "<image>"}, "0 images for 1"),
        ({"prompt": "<image>", "images": ["b.png"]}, "over the limit"),
        ({"prompt": "<image>", "images": ["http://127.0.0.1:9/a.png"]}, "data.fetch_urls"),
        ({"prompt": "<video>", "videos": ["a.mp4"]}, "video is not supported"),
    ],
)
def test_a_bad_image_names_its_row(pictured, model, row, message):
    (pictured.folder / "cut.png").write_bytes((pictured.folder / "a.png").read_bytes()[:-30])
    with pytest.raises(UserError, match=rf"row 1\).*({message})"):
        load(pictured, model("qwen3-vl"), [{"prompt": "fine"}, row], max_image_pixels=500)


def test_images_for_a_text_model_are_an_error(pictured):
    with pytest.raises(UserError, match="text model"):
        pictured.train()


def test_a_prompt_that_is_too_long_only_with_its_image(pictured, model):
    rows = [{"prompt": "<image>", "images": [name]} for name in ("black.png", "b.png")]
    limit = len(load(pictured, model("qwen3-vl"), rows).prompt(0).ids)
    assert list(load(pictured, model("qwen3-vl"), rows, max_prompt_tokens=limit).overlong) == [1]


def test_a_url_is_fetched_when_allowed(pictured, model):
    def handler(*arguments):
        return http.server.SimpleHTTPRequestHandler(*arguments, directory=pictured.folder)

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        rows = [{"prompt": "<image>", "images": [f"http://127.0.0.1:{server.server_port}/a.png"]}]
        assert load(pictured, model("qwen3-vl"), rows, fetch_urls=True).prompt(0).pictures[0].size == (24, 16)


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("L", (4, 2), 100)), (100, 100, 100)),
        (encoded(Image.new("I;16", (4, 2), 100 * 256)), (100, 100, 100)),
        (encoded(Image.new("RGB", (4, 2), "red").quantize()), (255, 0, 0)),
        (encoded(Image.new("P", (4, 2)), transparency=0), (255, 255, 255)),
        (encoded(Image.new("RGBA", (4, 2), (0, 0, 0, 51))), (204, 204, 204)),
        (encoded(Image.new("CMYK", (4, 2), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
    ],
    ids=["grey", "16-bit", "palette", "transparent palette", "alpha", "cmyk"],
)
def test_colours_as_a_person_sees_them(content, colour):
    assert images.decode(content, CONFIG).getpixel((0, 0)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_rotated_photograph_comes_out_upright(kind):
    picture, exif = Image.new("RGB", (32, 16)), Image.Exif()
    picture.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6  # to be turned clockwise, which brings the left half to the top
    content = encoded(picture, kind, exif=exif)
    seen = images.decode(content, CONFIG)
    assert seen.size == images.measure(content, CONFIG) == (16, 32)
    assert seen.getpixel((8, 4))[0] > 200 > 50 > seen.getpixel((8, 28))[0]
