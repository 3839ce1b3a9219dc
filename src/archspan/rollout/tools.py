"""Tools that the model can call. Whatever goes wrong in a call goes back to the model as text."""

import asyncio
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from archspan.chat import ToolCall
from archspan.config.rollout import RolloutConfig
from archspan.errors import UserError, some
from archspan.rollout.activity import Activity
from archspan.rollout.blocking import call_either
from archspan.rollout.content import as_content, shortened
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

    async def run(
        self, call: ToolCall, task: JsonObject, index: int = 0, own: Mapping[str, Callable[..., Any]] = {}
    ) -> ToolResult:
        """`index` is the call's place in its turn. `own` are the tools of the episode's environment."""
        try:
            if index >= self.config.max_calls_per_turn:
                raise ValueError(f"a turn can make at most {self.config.max_calls_per_turn} calls")
            if call.error:
                return ToolResult(f"Error: {call.error}")
            if call.name in own:
                result = await asyncio.create_task(self._call_own(own[call.name], call.arguments))
            elif call.name in self.tools:
                result = await self.client.call(call.name, call.arguments, task)
            else:
                names = some([*self.tools, *own], 30)
                raise ValueError(f"there is no tool {call.name}; the tools are {names}")
        except TimeoutError:
            result = ToolResult(f"Error: no answer within {self.config.tool_timeout_s:g} s.")
        except UserError:
            raise
        except Exception as error:
            result = ToolResult.of_error(error)
        return ToolResult(shortened(result.content, self.config.max_tool_chars), result.reward)

    async def _call_own(self, tool: Callable[..., Any], arguments: JsonObject) -> ToolResult:
        """Must be a task of its own, so that a timeout ends only what this call started."""
        activity = Activity()
        activity.adopt()
        try:
            async with asyncio.timeout(self.config.tool_timeout_s):
                return ToolResult(as_content(await call_either(tool, **arguments)))
        except (TimeoutError, asyncio.CancelledError):
            activity.end()
            raise
        except SystemExit as error:  # it would stop the event loop
            return ToolResult.of_error(error)

    def close(self) -> None:
        self.client.close()
