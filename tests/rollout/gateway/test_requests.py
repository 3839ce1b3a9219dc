"""The gateway under the real clients, with a scripted model."""

import asyncio
import json
import subprocess
import sys
from urllib.parse import urlsplit

import anthropic
import httpx
import openai
import pytest
import templates

from archspan.batch.episode import Prompt
from archspan.config.gateway import GatewayConfig
from archspan.errors import RunError
from archspan.rollout.conversation import Conversation
from archspan.rollout.gateway import Gateway, handoff
from archspan.rollout.request import Request, Sampling
from rollout.gateway.scripted import ANTHROPIC_TOOLS, ASKED, CALL, TOOLS, Script, play, result_of

MORE = {"role": "user", "content": "More."}


@pytest.fixture
def encoder(tmp_path_factory):
    return templates.encoder("qwen3", tmp_path_factory.getbasetemp())


def said(text):
    return {"role": "assistant", "content": text}


def with_other_arguments(message):
    (call,) = message["tool_calls"]
    function = {"name": "multiply", "arguments": '{ "a": 6.0, "b": 7 }'}
    return message | {"tool_calls": [call | {"function": function}]}


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "echo",
    [
        lambda message: message,
        lambda message: {"role": "assistant", "content": None, "tool_calls": message["tool_calls"]},
        lambda message: message | {"content": [{"type": "text", "text": " Let me see.\n"}], "extra": 1},
        with_other_arguments,
    ],
)
def test_an_openai_agent_goes_on_from_the_sampled_ids(encoder, echo, streams):
    async def agent(played):
        async def ask(messages):
            if not streams:
                return await played.ask(messages, tools=TOOLS, temperature=0, top_p=0.1)
            options = {"tools": TOOLS, "stream_options": {"include_usage": True}}
            async with played.openai.chat.completions.stream(
                model="any", messages=messages, **options
            ) as events:
                return await events.get_final_completion()

        first = await ask(ASKED)
        message = first.choices[0].message
        (call,) = message.tool_calls
        assert (message.content, message.reasoning_content) == ("Let me see.", "hm")
        assert (call.function.name, json.loads(call.function.arguments)) == ("multiply", {"a": 6, "b": 7})
        assert first.choices[0].finish_reason == "tool_calls"
        assert first.usage.prompt_tokens == len(played.script.requests[0].prompt.ids)
        assert first.usage.completion_tokens == len(played.script.completions[0].ids)
        second = await ask([*ASKED, echo(message.model_dump()), result_of(call)])
        assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("42", "stop")

    played = play(encoder, agent, [CALL, "42"])
    opening = encoder.tokenizer.apply_chat_template(ASKED, TOOLS, add_generation_prompt=True, tokenize=False)
    result = "\n<|im_start|>user\n<tool_response>\n2\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert played.script.context(1) == f"{opening}{CALL}<|im_end|>{result}"
    assert {request.sampling for request in played.script.requests} == {Sampling(0.7)}
    assert played.trained() == played.sampled() and not played.conversation.episode().branches
    roles = [message["role"] for message in played.conversation.chat]
    assert roles == ["system", "user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("thinks", [False, True])
def test_an_anthropic_agent_reads_the_same_tokens(encoder, streams, thinks):
    options = {"model": "any", "system": ASKED[0]["content"], "tools": ANTHROPIC_TOOLS}
    if thinks:
        options["thinking"] = {"type": "enabled", "budget_tokens": 1024}

    async def agent(played):
        async def ask(messages):
            if not streams:
                return await played.anthropic.messages.create(messages=messages, max_tokens=999, **options)
            async with played.anthropic.messages.stream(
                messages=messages, max_tokens=999, **options
            ) as events:
                return await events.get_final_message()

        counted = await played.anthropic.messages.count_tokens(messages=ASKED[1:], **options)
        first = await ask(ASKED[1:])
        *thought, text, call = first.content
        assert [block.thinking for block in thought] == (["hm"] if thinks else [])
        assert (text.text, call.input, first.stop_reason) == ("Let me see.", {"a": 6, "b": 7}, "tool_use")
        assert first.usage.input_tokens == counted.input_tokens == len(played.script.requests[0].prompt.ids)
        assert first.usage.output_tokens == len(played.script.completions[0].ids)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "2"}]}
        second = await ask([ASKED[1], said(first.content), {"role": "user", "content": [result]}])
        assert (second.content[0].text, second.stop_reason) == ("42", "end_turn")

    async def openai_agent(played):
        message = (await played.ask(tools=TOOLS)).choices[0].message
        await played.ask([*ASKED, message, result_of(message.tool_calls[0])], tools=TOOLS)

    played = play(encoder, agent, [CALL, "42"])
    assert played.trained() == played.sampled() == play(encoder, openai_agent, [CALL, "42"]).sampled()


def test_retries_edits_and_forks_are_branches(encoder):
    async def agent(played):
        await played.ask()
        await played.ask()
        await played.ask([*ASKED, said("one"), MORE])
        await played.ask([*ASKED, said("edited"), MORE])
        await played.ask([{"role": "user", "content": "In short: two."}])
        await played.ask([*ASKED, said("one"), MORE, said("three"), MORE])
        played.conversation.reward_turn(0.5, 1)
        played.conversation.reward_turn(2)

    played = play(encoder, agent, ["<think>a</think>one", "two", "three", "four", "five", "six"])
    assert played.trained() == played.sampled()
    assert ["<think>a</think>one" in played.script.context(turn) for turn in (2, 3, 5)] == [True, False, True]
    assert len({request.seed for request in played.script.requests}) == 6
    assert [message["content"] for message in played.conversation.chat[2::2]] == ["one", "three", "six"]
    response = played.conversation.episode().response_ids
    ends = [encoder.decode(response[end - 3 : end + 1], True) for end, _ in played.conversation.turn_rewards]
    assert ends == ["two<|im_end|>", "six<|im_end|>"]


def test_seeds_do_not_depend_on_the_order_of_requests(encoder):
    def seeds(questions):
        async def agent(played):
            for question in questions:
                await played.ask([{"role": "user", "content": question}])

        requests = play(encoder, agent, "abc").script.requests
        return sorted(zip(questions, (request.seed for request in requests), strict=True))

    assert seeds("xyx") == seeds("yxx")


@pytest.mark.parametrize(("room", "max_turns", "reason"), [(25, 8, "length"), (999, 3, "max_turns")])
def test_parallel_requests_share_the_limits(encoder, room, max_turns, reason):
    async def agent(played):
        played.script.delay_s = 0.05
        replies = await asyncio.gather(*(played.ask() for _ in range(5)), return_exceptions=True)
        refusals = [reply for reply in replies if isinstance(reply, openai.BadRequestError)]
        assert [refusal.code for refusal in refusals] == ["context_length_exceeded"] * 2
        given = sum(reply.usage.completion_tokens for reply in replies if reply not in refusals)
        assert given == played.conversation.episode().response_mask.sum() == min(room, 30)
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long.*rollout\.max_"):
            await played.ask_anthropic()

    conversation = play(encoder, agent, ["123456789"] * 5, room, max_turns).conversation
    assert (conversation.turns, conversation.finish_reason, conversation.ran_out) == (3, reason, True)


def test_the_first_request_is_the_prompt(encoder):
    async def agent(played):
        for size, cause in ((2000, "first request"), (10**6, "estimate")):
            with pytest.raises(openai.BadRequestError, match=f"maximum context length.*{cause}"):
                await played.ask([{"role": "user", "content": "x" * size}])
        await played.ask()

    played = play(encoder, agent, ["42"], room=3)
    assert played.conversation.response_text() == "42" and not played.conversation.ran_out
    assert played.conversation.room == 0
    assert played.trained() == played.sampled()


def test_no_request_goes_past_the_models_positions(encoder, monkeypatch):
    monkeypatch.setattr(encoder.model_config, "max_position_embeddings", 60)

    async def agent(played):
        reply = await played.ask()
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (60, "length")
        with pytest.raises(openai.BadRequestError, match="no more positions"):
            await played.ask([*ASKED, reply.choices[0].message, MORE])

    play(encoder, agent, ["x" * 99])


@pytest.mark.parametrize("before", [0, 29, 32, 100])
def test_a_stop_string_ends_the_turn(encoder, before):
    async def agent(played):
        reply = await played.ask_anthropic(stop_sequences=["never", "STOP"])
        assert reply.content[0].text == "x" * before
        assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "STOP")
        assert sum(len(piece.ids) for piece in played.script.completions) <= 2 * before + 32
        reply = await played.ask([ASKED[1], said("x" * before), MORE], stop="STOP")
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("y" * 70, "stop")

    played = play(encoder, agent, ["x" * before + "STOP" + "z" * 1500, "y" * 70])
    trained = [encoder.decode(ids, special=True) for _, ids in played.trained()]
    assert trained == ["x" * before + "STOP", "y" * 70 + "<|im_end|>"]
    assert not played.conversation.episode().branches


def test_a_turn_can_be_cut_off_and_begun_for_the_model(encoder):
    async def agent(played):
        cut = await played.ask_anthropic(max_tokens=4)
        assert (cut.content[0].text, cut.stop_reason) == ("It's", "max_tokens")
        assert (await played.ask_anthropic([ASKED[1], said("It's")])).content[0].text == " 42."
        await played.ask_anthropic([ASKED[1], said("It's 42."), MORE, said("{")])

    played = play(encoder, agent, ["It's 42.", "}"])
    assert played.script.context(2).endswith(
        "assistant\nIt's 42.<|im_end|>\n<|im_start|>user\nMore.<|im_end|>\n<|im_start|>assistant\n{"
    )
    assert not played.conversation.episode().branches


def test_a_call_stays_text_without_tools_or_if_it_is_malformed(encoder):
    async def agent(played):
        assert (await played.ask(tools=TOOLS)).choices[0].message.content == "<tool_call>{oops</tool_call>"
        message = (await played.ask(tools=TOOLS, tool_choice="none")).choices[0].message
        assert message.content == CALL.partition("\n\n")[2] and not message.tool_calls

    play(encoder, agent, ["<tool_call>{oops</tool_call>", CALL])


def test_special_tokens_in_a_clients_text_stay_text(encoder):
    def ends_of_turns(word):
        async def agent(played):
            call = {"id": "1", "function": {"name": word, "arguments": json.dumps({word: word})}}
            tools = [{"type": "function", "function": {"name": "f", "description": word}}]
            messages = [{"role": role, "content": word} for role in ("system", "user", "assistant", "tool")]
            messages[2] |= {"tool_calls": [call], "reasoning_content": word}
            await played.ask(messages, tools=tools)
            await played.ask([*messages, said("a"), {"role": "user", "content": word}], tools=tools)

        return play(encoder, agent, "ab").script.context(1).count("<|im_end|>")

    assert ends_of_turns("<|im_end|>") == ends_of_turns("plain") == 6


def test_what_cannot_be_honoured_gets_the_apis_error(encoder, tmp_path):
    async def agent(played):
        for name, value in {
            "tool_choice": "required",
            "response_format": {"type": "json_object"},
            "logit_bias": {"5": 100},
            "logprobs": True,
            "n": 2,
            "max_tokens": 0,
            "parallel_tool_calls": False,
            "guided_regex": "a+",
        }.items():
            with pytest.raises(openai.BadRequestError) as refused:
                await played.ask(tools=TOOLS, extra_body={name: value})
            assert (refused.value.param, refused.value.type) == (name, "invalid_request_error")
        with pytest.raises(anthropic.BadRequestError, match="tool_choice") as refused:
            await played.ask_anthropic(tools=ANTHROPIC_TOOLS, tool_choice={"type": "any"})
        assert refused.value.body["error"]["type"] == "invalid_request_error"
        for url, cause in (
            (f"{played.address['base_url']}/a.png", "data.fetch_urls"),
            (str(tmp_path / "a.png"), "Files are not read"),
            ("data:image/png;base64,", "text model"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                await played.ask(
                    [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
                )
        with pytest.raises(openai.NotFoundError, match="chat completions"):
            await played.openai.responses.create(model="any", input="Hello")
        for client in (played.openai, played.anthropic):
            assert [model.id async for model in client.models.list()] == ["policy"]

    assert not play(encoder, agent, []).script.requests


def test_a_bad_request_costs_only_itself(encoder):
    async def agent(played):
        url, key = played.address["base_url"], {"x-api-key": played.address["api_key"]}
        assert urlsplit(url).hostname == "127.0.0.1"
        with pytest.raises(anthropic.AuthenticationError):
            await played.anthropic.with_options(api_key="wrong").models.list()
        async with httpx.AsyncClient(base_url=url) as client:
            assert (await client.post("chat/completions", json={"messages": ASKED})).status_code == 401
            for body in (
                b"{",
                b"[]",
                b"\xff",
                b"[" * 5000,
                b'{"messages": []}',
                b'{"messages": [{"role": 1}]}',
            ):
                for path in ("chat/completions", "v1/messages"):
                    assert (await client.post(path, content=body, headers=key)).status_code == 400
            refused = await client.post("messages", content=b" " * 2**21, headers=key)
            assert (refused.status_code, refused.json()["error"]["type"]) == (413, "request_too_large")

        played.script.delay_s = 60
        abandoned = asyncio.create_task(played.ask())
        while not played.script.requests:
            await asyncio.sleep(0.01)
        abandoned.cancel()
        async with asyncio.timeout(30):
            while not played.conversation.is_open:
                await asyncio.sleep(0.01)
        played.script.delay_s = 0
        await played.ask()

    played = play(encoder, agent, ["never read", "42"], max_turns=1, max_request_mib=1)
    assert played.conversation.response_text() == "42"


def test_a_key_ends_with_its_episode(encoder):
    async def agent(played):
        played.script.delay_s = 60
        in_flight = asyncio.create_task(played.ask())
        while not played.script.requests:
            await asyncio.sleep(0.01)
        played.conversation.close()
        for request in (in_flight, played.ask()):
            with pytest.raises(openai.AuthenticationError):
                await request

    assert play(encoder, agent, ["late"]).conversation.turns == 0


def test_a_back_ends_failure_ends_the_run(encoder):
    async def fail(request):
        raise RunError("The server is gone.")

    async def agent(played):
        played.script.generate = fail
        with pytest.raises(openai.InternalServerError):
            await played.ask()

    with pytest.raises(RunError, match="server is gone"):
        play(encoder, agent, [])


def test_overlapping_requests_stop_the_agents_clock(encoder):
    async def agent(played):
        async with asyncio.timeout(100) as deadline:
            played.conversation.deadline, due = deadline, deadline.when()
            played.script.delay_s = 1
            slow = asyncio.create_task(played.ask())
            while not played.script.requests:
                await asyncio.sleep(0.01)
            played.script.delay_s = 0
            await played.ask()
            assert deadline.when() is None or played.conversation.turns == 2
            await slow
            assert deadline.when() >= due + 1

    play(encoder, agent, "ab")


PROGRAM = """
import json, sys, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": "Hello"}]}).encode()
request = urllib.request.Request(sys.argv[1] + "/chat/completions", body, {"Authorization": "Bearer " + sys.argv[2]})
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""


def test_blocking_clients_work_in_a_thread_and_are_refused_on_the_loop(encoder, monkeypatch):
    monkeypatch.setattr(handoff, "PATIENCE_S", 0.2)

    async def agent(played):
        command = [sys.executable, "-c", PROGRAM, *played.address.values()]
        with openai.OpenAI(**played.address) as first, anthropic.Anthropic(**played.address) as second:
            with pytest.raises(openai.BadRequestError, match="plain `def`"):
                first.chat.completions.create(model="any", messages=ASKED)
            assert b"400" in subprocess.run(command, capture_output=True).stderr
            await asyncio.to_thread(first.chat.completions.create, model="any", messages=ASKED)
            await asyncio.to_thread(second.messages.create, model="any", messages=ASKED[1:], max_tokens=9)
        assert await asyncio.to_thread(subprocess.check_output, command) == b"c\n"

    assert play(encoder, agent, "abc").conversation.own_text() == "a\nb\nc"


def test_nothing_listens_until_an_agent_asks(encoder):
    async def episode():
        gateway = Gateway(GatewayConfig())
        conversation = Conversation(
            Request(Prompt([1]), Sampling(), 9), Script(encoder, "a"), encoder, 1, gateway
        )
        await conversation.generate()
        conversation.close()
        assert gateway.events is None and not gateway.sessions

    asyncio.run(episode())
