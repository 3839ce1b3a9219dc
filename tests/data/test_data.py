"""What a row says arrives as it was written, whatever holds it."""

import bz2
import gzip
import json
import lzma

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import write_lines

from archspan.config.schema import DataConfig
from archspan.data.dataset import Dataset
from archspan.data.encoder import Encoder
from archspan.data.readers import read_rows
from archspan.data.rows import parse_row
from archspan.errors import UserError

CHAT = [
    {"role": "system", "content": 'It\'s "café" }\n {time], array(1)'},
    {"role": "user", "content": "2 + 2?"},
]


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(**arguments):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [CHAT[1], {"role": "assistant", "content": "", "tool_calls": [call]}]


def numbered(*answers):
    return [{"prompt": f"say {answer}", "answer": answer} for answer in answers]


def parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def parsed(path, **options):
    config = DataConfig(train=[str(path)], **options)
    return [parse_row(row, path.parent, config) for _, row in read_rows(str(path), "prompt", "train")]


@pytest.fixture(autouse=True)
def _cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def load(model):
    encoder = Encoder(model("llama"), DataConfig(train=["unused"]))

    def load(*sources, split="train"):
        data = Dataset(list(map(str, sources)), split, encoder)
        return [data.prompt(index) for index in range(len(data))]

    return load


def answers(prompts):
    return [prompt.task["ground_truth"] for prompt in prompts]


def contents(prompts):
    return [(prompt.ids.tolist(), prompt.task) for prompt in prompts]


def test_a_null_that_was_written_in_a_call_or_a_schema_is_kept(tmp_path):
    chat = calling(city="Oslo", unit=None, more={"days": [None], "at": None})
    tools = [tool("weather", unit={"enum": ["C", None], "default": None})]
    dumped = [message | {"name": None} for message in chat]
    dumped[1]["content"] = None
    (row,) = parsed(write_lines(tmp_path / "a.jsonl", [{"prompt": dumped, "tools": tools}]))
    assert (row.messages, row.template_kwargs) == (chat, {"tools": tools})


def test_parquet_pads_no_key_into_a_chat_or_a_rewards_values(tmp_path):
    rows = [
        {
            "prompt": calling(**{name: "1"}),
            "tools": [tool("weather", **{name: {"type": "string"}})],
            "reward_model": {"ground_truth": {name: 1}},
            "extra_info": {name: 1, "cases": [{name: [1, None]}], "always_null": None},
            "other": {"deep": {name: "a"}},
        }
        for name in "xy"
    ]
    assert parsed(parquet(tmp_path / "a.parquet", rows)) == parsed(write_lines(tmp_path / "a.jsonl", rows))


def test_a_parquet_map_is_an_object(tmp_path):
    answer = pyarrow.array([{"x": 1, "y": None}], pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"], "answer": answer}), tmp_path / "a.parquet")
    assert parsed(tmp_path / "a.parquet")[0].task["ground_truth"] == {"x": 1, "y": None}


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_arrows_json_type_at_any_depth(tmp_path, save):
    rows = [
        {
            "prompt": calling(city="Oslo", unit=None),
            "tools": [tool("weather", city={"type": "string"}), tool("time")],
            "answer": answer,
            "extra_info": {"cases": [{"a": None}, [1]]},
        }
        for answer in ({"x": None}, "seven", 7)
    ]
    values = datasets.List(datasets.Json())
    features = {"prompt": values, "tools": values, "answer": datasets.Json(), "extra_info": {"cases": values}}
    path = tmp_path / ("a.parquet" if save == "to_parquet" else "saved")
    getattr(datasets.Dataset.from_list(rows, features=datasets.Features(features)), save)(str(path))
    assert parsed(path) == parsed(write_lines(tmp_path / "a.jsonl", rows))
    assert parsed(path)[0].template_kwargs["tools"] == rows[0]["tools"]


@pytest.mark.parametrize("spell", [dict, json.dumps, repr])
def test_a_chat_template_kwargs_column(tmp_path, spell):
    given = {"enable_thinking": False, "reasoning_effort": "low"}
    rows = [
        {"prompt": "a", "chat_template_kwargs": spell(given)},
        {"prompt": "b", "chat_template_kwargs": None},
    ]
    assert [row.template_kwargs for row in parsed(parquet(tmp_path / "a.parquet", rows))] == [given, {}]


def test_false_in_a_csv_turns_thinking_off(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,enable_thinking\na,False\n")
    assert parsed(tmp_path / "a.csv")[0].template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize("route", ["lists", "arrays", "json"])
def test_chats_that_pandas_wrote_into_cells(tmp_path, route):
    tools = [tool("weather", unit={"enum": ["C", "F"]})] * 2
    row = {
        "prompt": CHAT + calling(city="Oslo"),
        "reward_model": {"ground_truth": "4"},
        "extra_info": {"n": 1},
    }
    row["tools"] = tools
    frame = pandas.DataFrame([row])
    if route == "arrays":
        frame = pandas.read_parquet(parquet(tmp_path / "a.parquet", [row]))
    elif route == "json":
        frame = frame.map(json.dumps)
    frame.to_csv(tmp_path / "a.csv")
    (read,) = parsed(tmp_path / "a.csv")
    assert (read.messages, read.text, read.template_kwargs) == (row["prompt"], None, {"tools": tools})
    assert (read.task["ground_truth"], read.task["extra_info"]["n"]) == ("4", 1)


@given(st.lists(st.text(), min_size=1, max_size=4), st.sampled_from([repr, json.dumps]))
def test_any_chat_survives_as_text(tmp_path_factory, texts, spell):
    chat = [{"role": "user", "content": text} for text in texts]
    row = parse_row({"prompt": spell(chat)}, tmp_path_factory.getbasetemp(), DataConfig(train=["unused"]))
    assert row.messages == chat


@pytest.mark.parametrize(
    "text", [f"{json.dumps(CHAT)} Sum up this chat.", '[{"role": "admin", "name": "Ada"}]', "{role} from"]
)
def test_a_prompt_that_only_looks_like_a_chat_stays_text(tmp_path, text):
    assert parsed(write_lines(tmp_path / "a.jsonl", [{"prompt": text}]))[0].text == text


def test_sharegpt_turns(tmp_path):
    row = {"prompt": [{"from": "human", "value": "2 + 2?"}], "system": CHAT[0]["content"]}
    assert parsed(write_lines(tmp_path / "a.jsonl", [row]))[0].messages == CHAT


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": repr(CHAT)[:-9]}, "starts as a list of messages"),
        ({"prompt": [CHAT[0], {"role": "user", "content": None}]}, r"message 1 \(user\) has no content"),
        ({"prompt": [{"from": "bing", "value": "a"}]}, "ShareGPT turn is from 'bing'"),
        ({"prompt": {"0": "a", "1": "b"}}, "orient='records'"),
        ({"prompt": "a", "answer": float("nan")}, "NaN"),
        ({"prompt": "a", "reward_model": {"ground_truth": {"x": [float("nan")]}}}, "NaN"),
        ({"prompt": "a", "chat_template_kwargs": [1]}, "must be an object"),
        ({"prompt": "a", "chat_template_kwargs": {"chat_template": "x"}}, "not a variable"),
        (
            {"prompt": "a", "enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}},
            "Keep one",
        ),
    ],
)
def test_a_near_miss_is_named_with_its_row(tmp_path, load, row, message):
    with pytest.raises(UserError, match=rf"line 2 \(row 1\).*{message}"):
        load(write_lines(tmp_path / "a.jsonl", [*numbered("1"), row]))


@pytest.mark.parametrize("column", [{"image": "a.png"}, {"images": ["a.png", "b.png"]}])
@pytest.mark.parametrize("prompt", ["2 + 2?", CHAT])
def test_images_with_no_mark_go_before_the_users_text(tmp_path, prompt, column):
    (row,) = parsed(write_lines(tmp_path / "a.jsonl", [{"prompt": prompt} | column]))
    assert row.images == [tmp_path / name for name in column.get("images", ["a.png"])]
    expected = [{"type": "image"}] * len(row.images) + [{"type": "text", "text": "2 + 2?"}]
    assert row.messages[-1]["content"] == expected


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_folder_or_a_glob_is_the_same_as_naming_every_file(tmp_path, load, split):
    (tmp_path / "more").mkdir()
    files = [
        write_lines(tmp_path / "aime.jsonl", numbered("007", "2024-01-01")),
        write_lines(tmp_path / "gsm8k_train.jsonl", numbered(1, 2.5)),
        parquet(tmp_path / "more/math.parquet", numbered("3")),
    ]
    for name in ("README.md", "._aime.jsonl", "more/a.png"):
        (tmp_path / name).write_text("not rows")
    expected = contents(load(*files))
    for source in (tmp_path, tmp_path / "*", tmp_path / "**"):
        assert contents(load(source, split=split)) == expected
    assert contents(load(tmp_path / "*.jsonl")) == expected[:4]


@pytest.mark.parametrize(("name", "column"), [("a.jsonl", "image"), ("metadata.jsonl", "file_name")])
def test_image_paths_in_a_folder_start_at_their_file(tmp_path, model, name, column):
    (tmp_path / "set/part").mkdir(parents=True)
    Image.new("RGB", (32, 32), "red").save(tmp_path / "set/part/a.png")
    write_lines(tmp_path / "set/part" / name, [{"prompt": "Colour?", column: "a.png"}])
    config = DataConfig(train=[str(tmp_path / "set")])
    data = Dataset(config.train, "train", Encoder(model("qwen3-vl"), config, sees_images=True))
    assert data.prompt(0).pictures[0].getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("pattern", ["{}.parquet", "{}/0.parquet", "data/{}-00000-of-00001.parquet"])
def test_a_folder_that_is_laid_out_by_splits(tmp_path, load, pattern):
    for split in ("train", "test", "validation"):
        (path := tmp_path / pattern.format(split)).parent.mkdir(exist_ok=True)
        parquet(path, numbered(split))
    assert answers(load(tmp_path) + load(tmp_path, split="test")) == ["train", "test"]
    assert answers(load(f"{tmp_path}:validation+train")) == ["validation", "train"]
    with pytest.raises(UserError, match="tset"):
        load(f"{tmp_path}:tset")


def test_a_config_pins_globs_and_splits_to_where_it_was_given(tmp_path, load, monkeypatch):
    (tmp_path / "[a]/set").mkdir(parents=True)
    write_lines(tmp_path / "[a]/set/train.jsonl", numbered("1"))
    monkeypatch.chdir(tmp_path / "[a]")
    saved = DataConfig(train=["set/*.jsonl", "set:train"]).train
    monkeypatch.chdir(tmp_path)
    assert answers(load(*DataConfig(train=saved).train)) == ["1", "1"]


def test_held_out_files_are_never_trained_on_by_a_guess(tmp_path, load):
    for name in ("train", "test", "extra"):
        write_lines(tmp_path / f"{name}.jsonl", numbered(name))
    with pytest.raises(UserError, match=r"named for test.*extra.jsonl"):
        load(tmp_path)
    assert answers(load(f"{tmp_path}:train")) == ["train"]


def test_a_table_that_cannot_be_read_is_not_passed_over(tmp_path, load):
    write_lines(tmp_path / "a.jsonl", numbered("1"))
    (tmp_path / "b.xlsx").write_text("rows")
    with pytest.raises(UserError, match=r"b\.xlsx is not in a format"):
        load(tmp_path)


def test_a_folder_whose_card_lists_configs(tmp_path, load):
    configs = [{"config_name": name, "data_files": f"{name}.jsonl", "default": name == "b"} for name in "ab"]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for name in "ab":
        write_lines(tmp_path / f"{name}.jsonl", numbered(name))
    assert answers(load(f"{tmp_path}:a:train", tmp_path)) == ["a", "b"]


def test_save_to_disk_folders(tmp_path, load):
    splits = {name: datasets.Dataset.from_list(numbered(name, "2")) for name in ("train", "validation")}
    splits["train"].save_to_disk(tmp_path / "sums.v1", num_shards=2)
    datasets.load_from_disk(tmp_path / "sums.v1").map(lambda row: {"answer": "cached"})
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "both")
    assert answers(load(tmp_path / "sums.v1")) == answers(load(tmp_path / "both")) == ["train", "2"]
    for prompts in (load(f"{tmp_path}/both:validation"), load(tmp_path / "both", split="test")):
        assert answers(prompts) == ["validation", "2"]
    for source in (tmp_path, tmp_path / "**"):
        assert [prompt.task["data_source"] for prompt in load(source)] == ["both"] * 2 + ["sums.v1"] * 2


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pyarrow.compress(content, "lz4", asbytes=True),
}


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_compressed_files(tmp_path, load, ending):
    rows = numbered("007", "é")
    plain = [write_lines(tmp_path / "a.jsonl", rows), parquet(tmp_path / "a.parquet", rows)]
    pandas.DataFrame(rows).to_csv(tmp_path / "a.tsv", sep="\t")
    (tmp_path / "a.json").write_text(json.dumps(rows))
    for path in (*plain, tmp_path / "a.tsv", tmp_path / "a.json"):
        packed, content = tmp_path / f"{path.name}.{ending}", COMPRESSORS[ending](path.read_bytes())
        packed.write_bytes(content)
        assert contents(load(packed)) == contents(load(plain[0]))
        for broken in (content[:-12], path.read_bytes()):
            packed.write_bytes(broken)
            with pytest.raises(UserError, match="cannot be read"):
                load(packed)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_list_of_68_mib_on_one_line(tmp_path, name):
    row = json.dumps({"prompt": "a", "notes": "x" * (1 << 20)})
    (tmp_path / name).write_text(f"[{','.join([row] * 68)}]")
    assert len(parsed(tmp_path / name)) == 68


@pytest.mark.parametrize(
    "texts",
    [['"Hello" she said', "b", "c"], ['"open', "b", "c"], ['"Quoted"', 'a 5" nail'], ['"a', 'b "c" d', 'e"']],
)
def test_a_tsv_whose_quotes_are_text(tmp_path, texts):
    (tmp_path / "a.tsv").write_text("prompt\tanswer\n" + "".join(f"{text}\t1\n" for text in texts))
    assert [row.text for row in parsed(tmp_path / "a.tsv")] == texts


def test_a_tsv_that_reads_both_ways_is_refused(tmp_path):
    rows = '"open\t1\nb\t2\nclose"\t3\n'
    (tmp_path / "a.tsv").write_text(f"prompt\tanswer\n{rows}")
    with pytest.raises(UserError, match=r"line 2: .* closes on line 4"):
        parsed(tmp_path / "a.tsv")
    (tmp_path / "a.tsv").write_text(f'"prompt"\t"answer"\n{rows}')
    assert [row.text for row in parsed(tmp_path / "a.tsv")] == ["open\t1\nb\t2\nclose"]


@pytest.mark.parametrize("text", ['"Hello" she said', "a\tb", "a\nb", 'a 5" nail'])
@pytest.mark.parametrize("answer", ["1", None])
def test_a_tsv_that_pandas_quoted(tmp_path, text, answer):
    pandas.DataFrame([{"prompt": text, "answer": answer}]).to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    assert [(row.text, row.task["ground_truth"]) for row in parsed(tmp_path / "a.tsv")] == [(text, answer)]
