"""Chats and sampled turns of less usual shapes, under published templates."""

import time

import pytest
import templates

from archspan.chat import Renderer, Turn
from archspan.chat.template import PROBE_TOOL, Template
from archspan.errors import UserError

TOOLS = {"tools": [PROBE_TOOL]}


def renderer(name):
    return Renderer(Template(templates.tokenizer(name), False, {}))


def said(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def trained(rendered):
    return [rendered.text[start:stop] for start, stop in rendered.trained]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen3", '<tool_call>\n{"name": "probe_tool", "arguments": {"text": "X"}}\n</tool_call>'),
        (
            "qwen3_coder",
            "<tool_call>\n<function=probe_tool>\n<parameter=text>\nX\n</parameter>\n</function>\n</tool_call>",
        ),
        ("glm5", "<tool_call>probe_tool<arg_key>text</arg_key><arg_value>X</arg_value></tool_call>"),
        ("gemma4", '<|tool_call>call:probe_tool{text:<|"|>X<|"|>}<tool_call|>'),
    ],
)
def test_calls_with_words_between_them_are_all_read(name, call):
    turn = renderer(name).parse(
        f"{call.replace('X', 'a')}\nAnd then\n{call.replace('X', 'b')} done", "", TOOLS
    )
    assert [call.arguments for call in turn.tool_calls] == [{"text": "a"}, {"text": "b"}]
    assert turn.content.split() == ["And", "then", "done"]


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("llama3_1", "{}; {}"),
        ("qwen3", "<tool_call>{}\n{}</tool_call>"),
        ("qwen3", "<tool_call>{}\n<tool_call>{}"),
    ],
)
def test_json_calls_in_a_row_are_all_read(name, form):
    text = form.format('{"name": "a", "parameters": {}}', '{"name": "b", "parameters": {}}')
    assert [call.name for call in renderer(name).parse(text, "", TOOLS).tool_calls] == ["a", "b"]


@pytest.mark.parametrize("text", ['{"name": "Bob", "age": 3}', '{"type": "cat"}'])
def test_an_answer_in_json_is_not_a_call(text):
    turn = renderer("llama3_1").parse(text, "", TOOLS)
    assert (turn.content, turn.tool_calls) == (text, ())


@pytest.mark.parametrize(
    ("name", "piece"),
    [
        ("gptoss", "<|channel|>analysis<|message|>Let me think again.<|end|><|start|>assistant"),
        ("llama3_1", " "),
        ("qwen3", "<tool_call>x</tool_call>" + " and" * 50),
    ],
)
def test_a_long_turn_that_repeats_itself_parses_quickly(name, piece):
    chat = renderer(name)
    chat.parse("", "", TOOLS)
    started = time.process_time()
    chat.parse(piece * (100_000 // len(piece)), "", TOOLS)
    assert time.process_time() - started < 3


@pytest.mark.parametrize(
    "system", ["/no_think", "Be brief. /no_think", "Be brief.\n/think", "Hi /system_override"]
)
def test_a_system_prompt_may_hold_switches(system):
    chat, messages = renderer("smollm3"), said(("system", system), ("user", "Q"), ("assistant", "A1"))
    rendered = chat.chat(messages, {})
    (turn,) = trained(rendered)
    assert turn.rpartition("</think>")[2].strip() == "A1<|im_end|>" and not rendered.dropped
    assert rendered.text.startswith(chat.prompt(messages[:2], {}).text)


def test_a_prompt_needs_no_turns():
    tokenizer = templates.tokenizer("qwen3")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{{ '' if m.content.endswith('?') else '.' }}{% endfor %}"
    )
    rendered = Renderer(Template(tokenizer, False, {})).prompt(said(("user", "Why?")), {})
    assert (rendered.text, rendered.dropped) == ("Why?", frozenset())


def test_an_empty_system_message_is_not_part_of_the_turn_before():
    messages = said(("user", "Q1"), ("assistant", "A1"), ("system", ""), ("user", "Q2"), ("assistant", "A2"))
    assert trained(renderer("qwen2_5").chat(messages, {})) == ["A1<|im_end|>", "A2<|im_end|>"]


def test_a_system_message_may_follow_a_turn_of_glms():
    chat = renderer("glm5")
    messages = said(("user", "Q1"), ("assistant", "A1"), ("system", "S"), ("user", "Q2"), ("assistant", "A2"))
    assert trained(chat.chat(messages, {})) == ["</think>A1", "</think>A2<|user|>"]
    assert chat.after_turn([], Turn("A1"), None, messages[2:3], {})[1] == "<|system|>S<|assistant|><think>"


@pytest.mark.parametrize("name", ["inkling", "muse_spark"])
def test_a_turn_may_answer_a_later_system_message(name):
    (turn,) = trained(renderer(name).chat(said(("user", "Q1"), ("system", "S1"), ("assistant", "A1")), {}))
    assert "A1" in turn and "S1" not in turn


def test_a_system_prompt_may_move_past_the_answers():
    messages = said(("system", "S1"), ("user", "Q1"), ("assistant", "A1"), ("user", "Q2"))
    assert trained(renderer("mistral_nemo").chat(messages, {})) == ["A1<eos>"]


def test_a_reply_that_would_move_to_the_start_is_refused():
    with pytest.raises(UserError, match="system messages, or moves them"):
        renderer("deepseekv3").after_turn([], Turn("A"), None, said(("system", "S")), {})


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("deepseek_r1_distill", {"content": "<think>T1</think>LOST<think>T2</think>A"}),
        ("glm5", {"content": "LOST<think>T1</think>A"}),
        ("qwen2_5", {"content": "<think>T1</think>A", "reasoning_content": "LOST"}),
    ],
)
def test_words_lost_around_reasoning_are_counted(name, turn):
    rendered = renderer(name).chat([*said(("user", "Q")), {"role": "assistant"} | turn], {})
    assert "LOST" not in rendered.text and rendered.dropped == {"text in or around reasoning"}


def test_reasoning_left_out_of_a_continued_prompt_is_counted():
    last = {"role": "assistant", "content": "", "reasoning_content": "First,"}
    assert renderer("qwen3").prompt([*said(("user", "Q")), last], {}).dropped == {"reasoning"}


def test_a_system_message_may_move_before_the_question():
    messages = said(("user", "Q1"), ("system", "S1"), ("assistant", "A1"))
    (turn,) = trained(renderer("deepseekv3").chat(messages, {}))
    assert turn.startswith("A1")


def test_the_date_may_change_between_two_renderings(monkeypatch):
    chat, messages = renderer("llama3_2"), said(("user", "Q"), ("assistant", "A1"))
    chat.chat(messages, {})
    dates, apply = iter(["31 Dec 2026"]), Template._apply

    def at_midnight(template, messages, opened, options):
        return apply(template, messages, opened, options | {"date_string": next(dates, "01 Jan 2027")})

    monkeypatch.setattr(Template, "_apply", at_midnight)
    assert trained(chat.chat(messages, {})) == ["A1<|eot_id|>"]
