"""Agents as their users write them. Each calls a tool, retries, summarises and runs two sub-agents at once."""

import asyncio
import base64
import io
from concurrent.futures import ThreadPoolExecutor

import agents
import anthropic
import openai
from PIL import Image

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}


def user(content):
    return {"role": "user", "content": content}


async def with_openai(question, **address):
    async with openai.AsyncOpenAI(**address) as client:

        async def ask(messages, **options):
            reply = await client.chat.completions.create(
                model="gpt", messages=messages, max_tokens=6, temperature=0.1, **options
            )
            return reply.choices[0].message

        tools = [{"type": "function", "function": {"name": "double", "parameters": SCHEMA}}]
        messages = [{"role": "system", "content": "Use tools."}, user(question)]
        await ask(messages, tools=tools)
        message = await ask(messages, tools=tools)
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "doubled"}
            for call in message.tool_calls or ()
        ]
        await ask([*messages, message, *(results or [user("Go on.")])], tools=tools)
        summary = [messages[0], user("In short: done.")]
        message = await ask(summary)
        await asyncio.gather(*(ask([*summary, message, user(f"Check {part}.")]) for part in "AB"))


def with_anthropic(question, **address):
    with anthropic.Anthropic(**address) as client:

        def ask(messages, **options):
            with client.messages.stream(model="claude", messages=messages, max_tokens=6, **options) as stream:
                return stream.get_final_message().content

        options = {"system": "Use tools.", "tools": [{"name": "double", "input_schema": SCHEMA}]}
        ask([user(question)], **options)
        blocks = ask([user(question)], **options)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": "doubled"}
            for block in blocks
            if block.type == "tool_use"
        ]
        ask([user(question), {"role": "assistant", "content": blocks}, user(results or "Go on.")], **options)
        ask([user("In short: done.")])
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda part: ask([user("Check.")], system=f"You are {part}."), "AB"))


async def with_framework(question, **address):
    agents.set_tracing_disabled(True)

    @agents.function_tool
    def double(n: int) -> str:
        return "doubled"

    async with openai.AsyncOpenAI(**address) as client:
        model = agents.OpenAIChatCompletionsModel("gpt", client)
        helper = agents.Agent("helper", instructions="Check.", model=model)
        await agents.Runner.run(helper, "In short: done.")
        await asyncio.gather(*(agents.Runner.run(helper, part) for part in "AAB"))
        # It raises if the episode runs out of turns, which are then trained as they stand.
        await agents.Runner.run(helper.clone(instructions="Use tools.", tools=[double]), question)


async def agent(conversation):
    address = {"base_url": conversation.base_url, "api_key": conversation.api_key}
    question, client = conversation.messages[-1]["content"], conversation.task["ground_truth"]
    if client == "anthropic":
        await asyncio.to_thread(with_anthropic, question, **address)
    else:
        await {"openai": with_openai, "framework": with_framework}[client](question, **address)


def with_images(conversation):
    file = io.BytesIO()
    Image.linear_gradient("L").resize((56, 84)).save(file, "PNG")
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file.getvalue()).decode()}
    address = {"base_url": conversation.base_url, "api_key": conversation.api_key}
    with openai.OpenAI(**address) as first, anthropic.Anthropic(**address) as second:
        options = {"model": "any", "max_tokens": 4}
        blocks = second.messages.create(messages=[user("Ready?")], **options).content
        shown = user([{"type": "text", "text": "Look:"}, {"type": "image", "source": source}])
        second.messages.create(
            messages=[user("Ready?"), {"role": "assistant", "content": blocks}, shown], **options
        )
        first.chat.completions.create(messages=conversation.messages, **options)
        linked = {"type": "image_url", "image_url": {"url": conversation.task["ground_truth"]}}
        first.chat.completions.create(messages=[user([linked])], **options)
    conversation.generate(4)
