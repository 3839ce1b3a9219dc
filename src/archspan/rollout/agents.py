"""The built-in agent loops. An agent is an async function that takes a Conversation."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable

from archspan.chat.messages import Options
from archspan.config.rollout import RolloutConfig
from archspan.errors import UserError, suggest
from archspan.files import find_function
from archspan.rollout.conversation import Conversation
from archspan.rollout.tools import Toolbox
from archspan.types import JsonObject

Agent = Callable[[Conversation], Awaitable[None]]


async def single_turn(conversation: Conversation) -> None:
    await conversation.generate()


class Agents:
    """Finds each row's agent."""

    def __init__(self, config: RolloutConfig) -> None:
        self.toolbox = Toolbox(config)
        self.builtin: dict[str, Agent] = {"single_turn": single_turn, "tools": self.use_tools}
        name = config.agent or ("tools" if config.tools else "single_turn")
        self.default: Agent = find_function(name, self.builtin, "rollout.agent", "agent")
        if not inspect.iscoroutinefunction(self.default):
            raise UserError(f"rollout.agent: {name} must be an `async def` that takes the conversation.")
        if name == "tools" and not config.tools:
            raise UserError("rollout.agent is `tools`, but rollout.tools names none.")

    def of(self, task: JsonObject) -> Agent:
        name = task["extra_info"].get("agent_name")
        if not name or self.default not in self.builtin.values():
            return self.default
        named = {"single_turn_agent": "single_turn", "tool_agent": "tools"}.get(name, name)
        if named not in self.builtin or (named == "tools" and not self.toolbox.schemas):
            hint = (
                "Set rollout.tools."
                if named == "tools"
                else f"{suggest(name, self.builtin)} Or set rollout.agent."
            )
            raise UserError(f"its agent_name is {name!r}, which this run does not have. {hint}")
        return self.builtin[named]

    @property
    def has_turns(self) -> bool:
        """Whether the model may be answered, which takes a template whose turns are understood."""
        return self.default is not single_turn or bool(self.toolbox.schemas)

    def template_kwargs(self, task: JsonObject) -> Options:
        shows_tools = self.of(task) is not single_turn and self.toolbox.schemas
        return {"tools": self.toolbox.schemas} if shows_tools else {}

    async def use_tools(self, conversation: Conversation) -> None:
        rewards = conversation.extra_info.setdefault("tool_rewards", [])
        while True:
            reply = await conversation.generate()
            calls = reply.tool_calls
            if not calls or reply.finish_reason != "stop":
                return
            if conversation.ends_here():  # nobody would read the results
                return
            results = await asyncio.gather(
                *(self.toolbox.run(call, conversation.task, index) for index, call in enumerate(calls))
            )
            rewards += [result.reward for result in results if result.reward is not None]
            if not conversation.observe([{"role": "tool", "content": result.text} for result in results]):
                return
