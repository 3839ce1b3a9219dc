"""Tools that the model can call. Whatever goes wrong in a call goes back to the model as text."""

import weakref

from archspan.chat import ToolCall
from archspan.config.rollout import RolloutConfig
from archspan.errors import UserError, some
from archspan.rollout.tool_client import ToolClient
from archspan.rollout.tool_definitions import ToolResult
from archspan.types import JsonObject


class Toolbox:
    def __init__(self, config: RolloutConfig) -> None:
        self.config = config
        self.client = ToolClient(config.tools, config.tool_timeout_s)
        weakref.finalize(self, self.client.close)
        self.schemas = self.client.schemas
        self.tools = [schema["function"]["name"] for schema in self.schemas]

    async def run(self, call: ToolCall, task: JsonObject, index: int = 0) -> ToolResult:
        """`index` is the call's place in its turn."""
        try:
            if index >= self.config.max_calls_per_turn:
                raise ValueError(f"a turn can make at most {self.config.max_calls_per_turn} calls")
            if call.error:
                return ToolResult(f"Error: {call.error}")
            name, arguments = self._parse(call)
            text, reward = await self.client.call(name, arguments, task)
        except TimeoutError:
            text, reward = f"Error: no answer within {self.config.tool_timeout_s:g} s.", None
        except UserError:
            raise
        except Exception as error:
            text, reward = f"Error: {type(error).__name__}: {error}", None
        if len(text) > (limit := self.config.max_tool_chars):
            text = f"{text[: limit - limit // 2]} [cut] {text[len(text) - limit // 2 :]}"
        return ToolResult(text.encode(errors="replace").decode(), reward)

    def _parse(self, call: ToolCall) -> tuple[str, JsonObject]:
        if call.name not in self.tools:
            raise ValueError(f"there is no tool {call.name}; the tools are {some(self.tools, 30)}")
        return call.name, call.arguments

    def close(self) -> None:
        self.client.close()
