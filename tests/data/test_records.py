"""A record is all that another process needs to make a row's prompt."""

import pickle

import numpy
import pytest
import transformers
from PIL import Image
from support import write_lines

from archspan.config.schema import DataConfig
from archspan.data.dataset import Dataset, make_prompt
from archspan.data.encoder import Encoder
from archspan.errors import UserError


@pytest.fixture
def pictured(tmp_path, model):
    Image.effect_noise((64, 96), 50).convert("RGB").save(tmp_path / "noise.png")
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "<image>What is it?", "images": ["noise.png"]}])
    config = DataConfig(train=[str(tmp_path / "rows.jsonl")])
    return Dataset(config.train, "train", Encoder(model("qwen3-vl"), config, sees_images=True))


def test_a_portable_record_needs_no_image_file(tmp_path, model, pictured):
    record = pickle.loads(pickle.dumps(pictured.portable_record(0)))
    expected = transformers.AutoProcessor.from_pretrained(model("qwen3-vl"))(
        text=[record.rendered.text], images=[Image.open(tmp_path / "noise.png")], return_tensors="pt"
    )
    (tmp_path / "noise.png").unlink()

    prompt = make_prompt(record, pictured.encoder)
    assert record.ids.dtype == numpy.int32
    assert list(prompt.ids) == expected["input_ids"][0].tolist()
    assert prompt.images["pixel_values"].equal(expected["pixel_values"])


def test_an_image_that_has_gone_names_its_row(tmp_path, pictured):
    (tmp_path / "noise.png").unlink()
    with pytest.raises(UserError, match=r"rows.jsonl, line 1 \(row 0\): there is no image .*noise.png"):
        pictured.portable_record(0)
