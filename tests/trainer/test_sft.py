import oracle
import pytest
import torch
import transformers
from PIL import Image
from support import CP2, ONE, assert_same_tensors, flags

from archspan.errors import UserError

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


WITH_TOOLS = chat(("user", "sum"), ("assistant", ""), ("tool", "1"), ("tool", "2"), ("assistant", "3"))
WITH_TOOLS[1]["tool_calls"] = [CALL]
ROWS = [
    {
        "messages": chat(
            ("system", "Be brief."),
            ("user", "hi"),
            ("assistant", "hello"),
            ("user", "bye"),
            ("assistant", "ab"),
            ("user", "…"),
        )
    },
    {"messages": WITH_TOOLS, "tools": TOOLS},
    {"messages": chat(("user", "x"), ("assistant", "y"))},
]


def loss(model, tokenizer, batches):
    """transformers' own loss, with labels between each `assistant\\n` and the stop token after it."""
    header, total, count = tokenizer.encode("<|im_start|>assistant\n"), 0, 0
    for inputs in batches:
        ids, labels, speaking = inputs["input_ids"][0].tolist(), [], False
        for index, token in enumerate(ids):
            speaking = speaking or ids[max(0, index - len(header)) : index] == header
            labels.append(token if speaking else -100)
            speaking = speaking and token != tokenizer.eos_token_id
        kept = len(labels) - labels.count(-100)
        total, count = total + kept * model(**inputs, labels=torch.tensor([labels])).loss, count + kept
    return total / count


@pytest.mark.parametrize("layout", [ONE, CP2], ids=str)
def test_the_loss_is_on_the_assistants_turns(job, model, shared_ranks, layout):
    run = job.sft(f"data.val={job.rows(ROWS)}", *flags(layout), *oracle.PLAIN_DESCENT)
    theirs, tokenizer = (
        oracle.load(model("llama")),
        transformers.AutoTokenizer.from_pretrained(model("llama")),
    )
    expected = loss(
        theirs,
        tokenizer,
        [
            tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), return_tensors="pt")
            for row in ROWS
        ],
    )
    assert run.column("actor/loss")[0] == pytest.approx(expected.item()) == run.column("val/loss")[0]
    expected.backward()
    oracle.assert_descended(run, theirs)


def test_an_image_after_an_assistants_turn(job, model):
    picture = Image.effect_mandelbrot((24, 16), (-2, -1, 1, 1), 40).convert("RGB")
    picture.save(job.folder / "a.png")
    messages = chat(
        ("user", "hi"), ("assistant", "show me"), ("user", [{"type": "image"}]), ("assistant", "nice")
    )
    job.rows([{"messages": messages, "images": ["a.png"]}])
    run = job.sft("trainer.prompts_per_step=1", *oracle.PLAIN_DESCENT, model="qwen3-vl")
    theirs, processor = (
        oracle.load(model("qwen3-vl")),
        transformers.AutoProcessor.from_pretrained(model("qwen3-vl")),
    )
    inputs = processor(text=processor.apply_chat_template(messages), images=[picture], return_tensors="pt")
    loss(theirs, processor.tokenizer, [inputs]).backward()
    oracle.assert_descended(run, theirs)


def test_resuming_with_lora_is_exact(job):
    job.rows(ROWS)
    options = ("model.lora.rank=2", "trainer.prompts_per_step=2")
    job.sft(*options, "trainer.steps=2")
    assert_same_tensors(
        job.sft(*options, "trainer.steps=4").model,
        job.sft(*options, "trainer.steps=4", name="unbroken").model,
    )


def test_a_chat_with_nothing_to_learn_names_its_row(job):
    job.rows([*ROWS, {"messages": chat(("user", "x"))}])
    with pytest.raises(UserError, match=r"row 3.*no assistant turn"):
        job.sft()
