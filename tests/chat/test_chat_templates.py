"""Every published template that TRL ships, against transformers' rendering and TRL's own masks."""

import asyncio
import json
import random

import pytest
import templates

from archspan.batch.episode import Prompt
from archspan.chat.template import Template
from archspan.errors import UserError
from archspan.rollout.conversation import Conversation
from archspan.rollout.request import Completion, Request, Sampling

each_template = pytest.mark.parametrize("name", templates.NAMES)
PROPERTIES = {"city": "string", "days": "integer", "options": "object", "exact": "boolean"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Look it up.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": kind, "description": key} for key, kind in PROPERTIES.items()},
                "required": ["city"],
            },
        },
    }
]
AWKWARD = [
    "",
    " ",
    "naïve 東京 🙂",
    "two\n\nlines",
    "{braces} [and] <b>tags</b>",
    "a < b",
    "Assistant: no",
    "7",
]


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("templates")


@pytest.fixture
def encoder(name, root):
    return templates.encoder(name, root)


def chat(encoder, *contents):
    """User and assistant in turn, after a system prompt if the template takes one."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    with_system = [{"role": "system", "content": "SYSTEM-TEXT"}, *turns]
    return with_system if encoder.chat.template.probe(with_system[:2], True, {}) else turns


def masked(encoder, messages, **options):
    rendered = encoder.chat.chat(messages, options)
    ((ids, ranges),) = encoder.tokenize_rendered([rendered])
    return rendered, ids, ranges, [encoder.decode(ids[start:stop], special=True) for start, stop in ranges]


def called(arguments, count=1):
    calls = [
        {"id": f"abcdefgh{n}", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        for n in range(count)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def writes_calls(encoder):
    return "Oslo" in encoder.chat.template.probe(
        [{"role": "user", "content": "Q"}, called({"city": "Oslo"})], False, {"tools": TOOLS}
    )


def test_there_are_many():
    assert len(templates.NAMES) > 100


@each_template
def test_only_the_answers_are_trained(encoder):
    encoder.check_template(with_tools=writes_calls(encoder))
    _, ids, ranges, trained = masked(
        encoder, chat(encoder, "USER-ONE", "ANSWER-ONE", "USER-TWO", "ANSWER-TWO")
    )
    assert ["ANSWER-ONE" in trained[0], "ANSWER-TWO" in trained[1], len(trained)] == [True, True, 2]
    assert not any(word in text for text in trained for word in ("USER-", "SYSTEM-"))
    assert ids[ranges[-1][1] - 1] in encoder.stop_ids


def twins():
    return [name for name in templates.NAMES if (templates.FOLDER / f"{name}_training.jinja").exists()]


@pytest.mark.parametrize("name", twins())
def test_the_mask_is_that_of_the_training_twin(encoder, name):
    """A twin also trains the line break, or second stop token, that follows a turn's end and is never sampled."""
    twin = templates.tokenizer(name)
    twin.chat_template = templates.source(f"{name}_training")
    thoughtful = chat(encoder, "Q1", "A1")
    thoughtful[-1][encoder.chat.template.reasoning_key or "unread"] = "hmm"
    result = {"role": "tool", "name": "weather", "tool_call_id": "abcdefgh0", "content": "rain"}
    cases = [(chat(encoder, "Q1", "A1", "Q2", "A2"), {}), (chat(encoder, "Q1", "A1"), {}), (thoughtful, {})]
    if writes_calls(encoder):
        episode = [
            *chat(encoder, "Q1"),
            called({"city": "Oslo"}),
            result,
            {"role": "assistant", "content": "A2"},
        ]
        cases.append((episode, {"tools": TOOLS}))
    compared = 0
    for messages, options in cases:
        _, ids, ranges, _ = masked(encoder, messages, **options)
        given = encoder.chat.template.adapt(messages)
        if encoder.chat.template._wants_parts:
            given = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in given]
        theirs = twin.apply_chat_template(given, return_assistant_tokens_mask=True, **options)
        if theirs["input_ids"] != ids:
            continue
        trained_by_twin = [token for token, kept in zip(ids, theirs["assistant_masks"], strict=True) if kept]
        if "hmm" in encoder.decode(ids) and "hmm" not in encoder.decode(trained_by_twin):
            continue  # a twin for answering without thought trains no reasoning, and we train any that a row has
        compared += 1
        expected, ours = theirs["assistant_masks"], [0] * len(ids)
        for start, stop in ranges:
            ours[start:stop] = [1] * (stop - start)
            while stop < len(ids) and encoder.decode([ids[stop]], special=True) in ("\n", "<eos>"):
                expected[stop], stop = 0, stop + 1
        shown = [
            encoder.decode([t for t, kept in zip(ids, mask, strict=True) if kept], True)
            for mask in (ours, expected)
        ]
        assert shown[0] == shown[1]
        assert ours == expected
    if not compared:
        pytest.skip("the twin renders every one of these chats differently")


@each_template
def test_awkward_content_stays_with_its_speaker(encoder, name):
    rng = random.Random(name)
    spelled = [token for token in encoder.special if "think" not in token.lower() and "channel" not in token]
    spelled = [token for token in spelled if not any(kind in token for kind in ("image", "video", "audio"))]
    for _ in range(6):
        noise = [
            rng.choice([rng.choice(AWKWARD), rng.choice(spelled), "".join(rng.choices(spelled, k=3))])
            for _ in range(8)
        ]
        contents = [
            f"{noise[2 * n]}{word}{noise[2 * n + 1]}"
            for n, word in enumerate(["ASKED", "ONE", "ASKED", "TWO"])
        ]
        empty = rng.randrange(8)
        if empty < 3:
            contents[empty] = ""
        *_, trained = (
            masked(encoder, chat(encoder, *contents))
            if contents[1] or not name.startswith("mistral")
            else [None]
        )
        if trained is None:  # Mistral's refuse an empty answer
            continue
        assert len(trained) == 2 and not any("ASKED" in text or "SYSTEM-" in text for text in trained), (
            contents
        )
        if not name.startswith("muse_spark"):  # which spells special tokens in another way
            assert contents[1].strip() in trained[0] and contents[3].strip() in trained[1], contents
        assert "TWO" in trained[1]


@each_template
def test_reasoning_is_trained_in_every_turn(encoder):
    messages = chat(encoder, "Q1", "<think>first thought</think>A1", "Q2", "<think>second thought</think>A2")
    rendered, *_, trained = masked(encoder, messages)
    assert (
        "first thought" in trained[0]
        and "second thought" in trained[1]
        and "reasoning" not in rendered.dropped
    )
    assert (
        rendered.text.count("<think>") == rendered.text.count("</think>")
        or "think>" in rendered.text.split("Q1")[0]
    )
    turn = encoder.chat.parse(
        trained[0].removesuffix(encoder.chat.grammar({}).footer), _lead(rendered, 0), {}
    )
    assert (turn.reasoning, turn.content) == ("first thought", "A1")


def _lead(rendered, turn):
    before = rendered.text[: rendered.trained[turn][0]]
    return "<think>" if before.rstrip().endswith("<think>") else ""


class Script:
    def __init__(self, turns):
        self.turns = iter(turns)

    async def generate(self, request):
        ids = next(self.turns)
        return Completion(ids, [0.0] * len(ids), "stop")


def random_arguments(rng):
    text = rng.choice(["Oslo", "naïve 東京 🙂", "7", "true", "{a: [1]}", "a < b > c", "x, y=2"])
    nested = {"list": [1, 2.5, "z", {"deep": [True, None]}], "empty": {}}
    extras = {"days": rng.randrange(99), "options": nested, "exact": rng.random() < 0.5}
    return {"city": text} | {key: value for key, value in extras.items() if rng.random() < 0.7}


@each_template
def test_a_tool_episode_is_the_templates_own(encoder, name):
    if not writes_calls(encoder):
        pytest.skip("it writes no tool calls")
    rng, options = random.Random(name), {"tools": TOOLS}
    for count in (1, 1, 2):
        arguments = random_arguments(rng)
        opening, turn = chat(encoder, "Weather?"), called(arguments, count)
        rendering = encoder.chat.template.probe([*opening, turn], False, options)
        if rendering.count("weather") - encoder.chat.prompt(opening, options).text.count("weather") < count:
            continue  # it takes one call a turn
        _, ids, ((start, stop),), _ = masked(encoder, [*opening, turn], **options)
        assert ids[stop - 1] in encoder.stop_ids

        async def play(ids=ids, start=start, stop=stop, opening=opening):
            prompt = Prompt(ids[:start], messages=opening, template_kwargs=options)
            script = Script([ids[start:stop], [ids[stop - 1]]])
            conversation = Conversation(Request(prompt, Sampling(), 9999), script, encoder, 4)
            reply = await conversation.generate()
            assert conversation.observe(
                [{"role": "tool", "content": f"rain {n}"} for n in range(len(reply.tool_calls))]
            )
            await conversation.generate()
            return reply, conversation.episode()

        reply, episode = asyncio.run(play())
        assert [(call.name, json.dumps(call.arguments, sort_keys=True)) for call in reply.tool_calls] == [
            ("weather", json.dumps(arguments, sort_keys=True))
        ] * count
        assert reply.content == ""
        turn["tool_calls"] = [call.as_dict() for call in reply.tool_calls]
        results = [
            {"role": "tool", "name": "weather", "tool_call_id": call.id, "content": f"rain {n}"}
            for n, call in enumerate(reply.tool_calls)
        ]
        if encoder.chat.template._wants_argument_text:
            for call in turn["tool_calls"]:
                call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
        whole = encoder.tokenizer.apply_chat_template(
            [*opening, turn | {"tool_calls": _in_order(turn, arguments)}, *results],
            add_generation_prompt=True,
            **options,
        )["input_ids"]
        ours = ids[:start] + episode.response_ids[:-1].tolist()
        assert without_rewrites(encoder, ours) == without_rewrites(encoder, whole)
        added = episode.response_ids[stop - start : -1].tolist()
        assert added == whole[-len(added) :] and not any(episode.response_mask[stop - start : -1])


def without_rewrites(encoder, ids):
    """Once a turn is not the last, a template may drop its empty reasoning, or close it with another token."""
    text = encoder.decode(ids, special=True).replace("<think>\n\n</think>\n\n", "")
    return text.replace("</function_calls><eos>", "</function_calls><|im_end|>")


def _in_order(turn, arguments):
    """Some formats sort a call's arguments."""
    return [
        call | {"function": call["function"] | {"arguments": arguments}}
        if isinstance(call["function"]["arguments"], dict)
        else call
        for call in turn["tool_calls"]
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (name, value)
        for name in (
            "qwen3",
            "qwen3_coder",
            "glm5",
            "llama3_1",
            "deepseekv3_v5",
            "mistral_large_4",
            "gptoss",
            "gemma4",
        )
        for value in (
            'say "hi"\\n',
            "line\nbreak",
            "</tool_call> and <tool_call>x",
            "</think><think>",
            "<|im_end|>",
            "",
        )
        if "<tool_call>" not in value or name == "qwen3"
    ],
)
def test_an_argument_may_spell_the_formats_own_tags(encoder, value):
    *_, (text,) = masked(encoder, [{"role": "user", "content": "Q"}, called({"city": value})], tools=TOOLS)
    for closer in encoder.chat.grammar({}).closers:
        text = text.removesuffix(closer)
    (call,) = encoder.chat.parse(text, "", {"tools": TOOLS}).tool_calls
    assert (call.name, call.arguments) == ("weather", {"city": value})


@pytest.mark.parametrize("name", ["qwen3"])
def test_a_chat_is_rendered_twice_however_many_turns_it_has(encoder, monkeypatch):
    masked(encoder, chat(encoder, "Q", "A"))
    messages, rendered, apply = chat(encoder, *["Q", "A"] * 200), [], Template._apply
    monkeypatch.setattr(Template, "_apply", lambda *given: rendered.append(1) or apply(*given))
    assert len(masked(encoder, messages)[2]) == 200 and len(rendered) == 2


@pytest.mark.parametrize("name", ["qwen3", "mistral_nemo", "glm5", "gptoss"])
def test_a_call_that_cannot_be_read_is_an_error_for_the_model(encoder):
    *_, (text,) = masked(encoder, [{"role": "user", "content": "Q"}, called({"city": "Oslo"})], tools=TOOLS)
    (call,) = encoder.chat.parse(text[: text.index("Oslo") + 2], "", {"tools": TOOLS}).tool_calls
    assert call.error


@pytest.mark.parametrize("name", ["llama3_1"])
def test_a_turn_that_answers_nothing_is_refused(encoder):
    with pytest.raises(UserError, match="starts with an assistant turn"):
        masked(encoder, [{"role": "assistant", "content": "A"}])
