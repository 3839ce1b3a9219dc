"""From a sampled turn's text to its content, reasoning and tool calls. transformers finds the regions."""

import re

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from archspan.chat.call_formats import CallFormat, Parameters, read_calls
from archspan.chat.messages import Turn
from archspan.types import ToolSchema

# What opens reasoning, and what closes it: <think>, then GPT-OSS's, Gemma's, Mistral's, Muse's and Inkling's.
REASONING_OPENS = (
    r"<think>|<\|channel\|>analysis<\|message\|>|<\|channel>thought|\[THINK\]| to=self<\|message\|>"
    r"|<\|content_thinking\|>"
)
REASONING_CLOSES = r"</think>|<\|end\|>|<channel\|>|\[/THINK\]|<\|eom\|>|<\|end_message\|>"
# Formats that send a turn as several messages put these between its parts.
CHANNELS = (
    r"<\|start\|>assistant|<\|channel\|>(?:final|commentary)<\|message\|>| to=[\w.-]+<\|message\|>|<\|eo[m]\|>"
    r"|<\|end\|>|<\|message_model\|>|<\|content_text\|>|<\|end_message\|>|<\|END_RESPONSE\|>"
)


class Parser:
    def __init__(self, call_format: CallFormat, reads_calls: bool = True) -> None:
        self.call_format = call_format
        self.framing = re.compile("|".join(filter(None, (CHANNELS, call_format.framing))))
        regions = {
            "reasoning": {"open_pattern": REASONING_OPENS, "close_pattern": REASONING_CLOSES},
            "calls": {"open_pattern": call_format.opening, "close_pattern": call_format.closing},
            "content": {},
        }
        if not reads_calls:
            del regions["calls"]
        verbatim = {"content": "text", "content_args": {"strip": False}, "repeats": True}
        self.regions = load_response_template(
            {
                "start_anchor_pattern": r"\A",
                "fields": {name: ends | verbatim for name, ends in regions.items()},
            }
        )

    def parse(self, text: str, prefill: str, tools: list[ToolSchema]) -> Turn:
        """`prefill` is what the prompt wrote of this turn. `text` has no stop token."""
        found = parse_response(prefill + text, self.regions, prefix="")
        parameters = _parameters(tools)
        calls = []
        for body in found.get("calls", ()):
            calls += read_calls(self.call_format, body, parameters)
        content = self.framing.sub("", "".join(found.get("content", ()))).strip()
        reasoning = "\n".join(part.strip() for part in found.get("reasoning", ())).strip()
        return Turn(content.removeprefix("</think>").strip(), reasoning, tuple(calls))


def _parameters(tools: list[ToolSchema]) -> Parameters:
    parameters = {}
    for tool in tools:
        function = tool.get("function", tool)
        schema = function.get("parameters") or {}
        parameters[function.get("name", "")] = schema.get("properties") or {}
    return parameters
