"""Data files and configs as people really save and type them."""

import csv
import io
import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest
import tiny
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from archspan.config.load import dump_config, load_config
from archspan.config.schema import Config, DataConfig
from archspan.data.dataset import Dataset
from archspan.data.encoder import Encoder
from archspan.data.order import rows_at
from archspan.data.readers import read_rows
from archspan.errors import UserError, printable

ROWS = [{"prompt": 'Café, "quoted";\nnext', "answer": "007"}, {"prompt": "NA", "answer": "1.50"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.fixture
def load(model):
    def load(*paths, folder=None, template_kwargs=lambda task: {}, **options):
        config = DataConfig(train=list(map(str, paths)), **options)
        return Dataset(
            config.train, "train", Encoder(folder or model("llama"), config), template_kwargs=template_kwargs
        )

    return load


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", ("\ufeff" + LINES + "\n").replace("\n", "\r\n")),
        ("a.JSONL", LINES.rstrip()),
        ("a.json", LINES),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.csv", "\ufeff" + table(ROWS) + ",\r\n"),
        ("a.csv", table(ROWS, ";")),
        ("a.csv", 'Prompt, Answer\n"Café, ""quoted"";\nnext", 007\nNA, 1.50\n'),
        ("a.tsv", table(ROWS, "\t")),
        ("a.parquet", None),
    ],
)
def test_every_form_gives_the_clean_files_rows(tmp_path, load, name, content):
    (tmp_path / "clean.jsonl").write_text(LINES)
    if content:
        (tmp_path / name).write_bytes(content.encode())
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / name)
    data = load(tmp_path / name)
    assert data.fingerprint() == load(tmp_path / "clean.jsonl").fingerprint()
    assert [data.prompt(n).task["ground_truth"] for n in range(2)] == ["007", "1.50"]


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1).filter(
            lambda t: t.strip() not in ("", "prompt")
        ),
        min_size=1,
        max_size=5,
    )
)
def test_any_text_survives_csv(tmp_path_factory, texts):
    rows, path = (
        [{"prompt": text, "answer": "0" + text} for text in texts],
        tmp_path_factory.mktemp("csv") / "a.csv",
    )
    path.write_bytes(table(rows).encode())
    assert [row for _, row in read_rows(str(path), "prompt", "train")] == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES.encode("utf-16"), "not UTF-8"),
        ("a.csv", table(ROWS).encode("cp1252"), "not UTF-8"),
        ("a.jsonl", LINES + '{"prompt": "x",}\n', "a.jsonl, line 3, column"),
        ("a.jsonl", LINES + '{"question": "x"}\n', r"line 3 \(row 2\): there is no column 'prompt'"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "appears twice"),
        ("a.jsonl", '{"prompt": ""}', "empty"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "surrogate"),
        ("a.jsonl", '{"prompt": "a", "x": ' + "[" * 50 + "]" * 50 + "}", "nests deeper"),
        ("a.jsonl", "[" * 10**6, "nests too deeply"),
        ("a.jsonl", "", "has no rows"),
        ("a.csv", "prompt,answer\nWhat is 1,000?,3\n", "line 2: 3 cells under 2 columns"),
        ("a.csv", 'prompt,answer\n"open,3\n', "double quotes"),
        ("a.parquet", "text", "cannot be read as Parquet"),
        ("a.xlsx", "x", "not in a format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_place_and_cause(tmp_path, load, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message):
        load(tmp_path / name)


def test_a_data_set_folder_as_the_hub_lays_it_out(tmp_path, load, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "set/train.parquet")
    assert load(tmp_path / "set").fingerprint() == load(tmp_path / "set/train.parquet").fingerprint()


def test_overlong_rows_are_counted_with_their_tools_and_keep_their_numbers(job, load):
    path = job.rows([{"prompt": "x" * length} for length in (5, 500, 20)])
    plain = load(path, path, max_prompt_tokens=60)
    assert (list(plain.overlong), plain.prompt(3).row) == ([1, 4], 5)
    tools = {"tools": [{"type": "function", "function": {"name": "calculator_tool"}}]}
    assert list(load(path, max_prompt_tokens=60, template_kwargs=lambda task: tools).overlong) == [1, 2]
    with pytest.raises(UserError, match=r"row 1.*longer than"):
        load(path, max_prompt_tokens=60, overlong="error")


def test_one_bos_with_or_without_a_template(job, load, model, tmp_path):
    folder, tokenizer = shutil.copytree(model("llama"), tmp_path / "model"), tiny.tokenizer()
    tokenizer.bos_token = "<|im_start|>"
    adds_bos = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.backend_tokenizer.post_processor = adds_bos
    tokenizer.save_pretrained(folder)
    path = job.rows([{"prompt": "hi"}])
    assert load(path, folder=folder).prompt(0).ids[:2].tolist() == [1, tokenizer.convert_tokens_to_ids("u")]
    (folder / "chat_template.jinja").unlink()
    assert tokenizer.decode(load(path, folder=folder).prompt(0).ids) == "<|im_start|>hi"
    with pytest.raises(UserError, match="no chat template"):
        load(job.rows([{"prompt": [{"role": "user", "content": "hi"}]}]), folder=folder)


def test_a_data_set_smaller_than_a_batch_repeats_in_groups_of_their_own(job):
    job.rows([{"prompt": "only", "answer": "1"}])
    episodes = job.train().episodes()
    assert (
        len({episode["group"] for episode in episodes}) == 3
        and len({str(e["response_ids"]) for e in episodes}) == 9
    )


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 99))
def test_each_epoch_has_every_row_once(size, batch, seed):
    order = [row for first in range(0, 2 * size, batch) for row in rows_at(first, batch, size, seed, True)]
    assert sorted(order[:size]) == sorted(order[size : 2 * size]) == list(range(size))


MINIMAL = "model: {path: m}\ndata: {train: ~/a.csv}\nreward: {function: gsm8k}\n"


def config(tmp_path, text=MINIMAL, *overrides):
    (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(Config, tmp_path / "c.yaml", overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_type_it(tmp_path, encoding):
    text = (MINIMAL + "optim:\n  lr: 1e-5\nrollout:\ntrainer: {steps: 1_000, project: 2027-01-01}\n").replace(
        "\n", "\r\n"
    )
    loaded = config(tmp_path, text.encode(encoding), "trainer.output_dir=runs/#1: a", "reward.kwargs.k=010")
    assert (loaded.optim.lr, loaded.trainer.steps, loaded.trainer.project) == (1e-5, 1000, "2027-01-01")
    assert "~" not in loaded.data.train[0] and loaded.trainer.output_dir.endswith("runs/#1: a")
    assert loaded.reward.kwargs == {"k": "010"}
    assert config(tmp_path, dump_config(loaded)) == loaded


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (MINIMAL + "optim: {lr: 1}\noptim: {eps: 1}", [], "line 5: optim is set twice"),
        (MINIMAL, ["optim.learning_rate=1"], "Unknown key optim.learning_rate"),
        (MINIMAL, ["paralel.tp=2"], "Did you mean parallel"),
        (MINIMAL, ["trainer.steps=yes"], "expected a number"),
        (MINIMAL, ["optim.lr=nan"], "optim.lr"),
        (MINIMAL, ["parallel.ep=2"], "dp=2 would work"),
        (MINIMAL, ["steps"], "key=value"),
        ("model: {path: m}", [], "data.train is not set"),
        ("model:\n\tpath: m", [], "line 2"),
        ("a: !!python/object/apply:os.getcwd []", [], "line 1"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)),
            [],
            "expands to more than",
        ),
        ("#" * 300_000, [], "larger than 256 KiB"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_config_names_its_cause(tmp_path, text, overrides, message):
    with pytest.raises(UserError, match=message):
        config(tmp_path, text, *overrides)


def test_text_cannot_steer_a_terminal():
    assert printable("é\x1b[2J\r\u202e\n") == "é\\x1b[2J\\r\\u202e\n"
