"""The built-in agent loops. An agent is a function that takes a Conversation."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from archspan.chat import Messages
from archspan.chat.messages import Options
from archspan.config.rollout import RolloutConfig
from archspan.errors import UserError, suggest
from archspan.files import find_function
from archspan.rollout.blocking import Blocking, call_either, is_async
from archspan.rollout.conversation import Conversation
from archspan.rollout.environments import Environments
from archspan.rollout.tools import Toolbox
from archspan.types import JsonObject

Agent = Callable[[Conversation], Awaitable[object]]  # it may give its reward


async def single_turn(conversation: Conversation) -> None:
    await conversation.generate()


def _as_agent(function: Callable[..., Any], name: str) -> Agent:
    if inspect.isclass(function) and hasattr(function, "reset"):
        raise UserError(f"rollout.agent: {name} is an environment. Name it in rollout.environments.")
    if inspect.isclass(function):
        raise UserError(f"rollout.agent: {name} is a class. Name a function, or an object with `__call__`.")
    try:
        inspect.signature(function).bind("conversation")
    except TypeError:
        raise UserError(f"rollout.agent: {name} must take one argument, the conversation.") from None
    if is_async(function):
        return function
    return lambda conversation: call_either(function, Blocking(conversation))


class Agents:
    """Finds each row's agent."""

    def __init__(self, config: RolloutConfig, has_reward: bool = True) -> None:
        """`has_reward` is whether the run has a reward function or a reward model."""
        self.has_reward = has_reward
        self.toolbox = Toolbox(config)
        try:
            self.environments = Environments(config, self.toolbox)
            self.builtin: dict[str, Agent] = {"single_turn": single_turn, "tools": self.use_tools}
            name = config.agent or ("tools" if config.tools else "single_turn")
            self.default = _as_agent(find_function(name, self.builtin, "rollout.agent", "agent"), name)
            if name == "tools" and not config.tools:
                raise UserError("rollout.agent is `tools`, but rollout.tools names none.")
            if self.environments.for_all and self.default not in self.builtin.values():
                raise UserError(
                    "rollout.environments takes every row, so rollout.agent would get none. Keep one."
                )
        except BaseException:
            self.toolbox.close()
            raise

    def of(self, task: JsonObject) -> Agent:
        if environment := self.environments.of(task):
            return partial(self.environments.play, environment)
        if self.environments.named and not self.has_reward and self.default in self.builtin.values():
            source = str(task.get("data_source"))
            raise UserError(
                f"it names no environment, nor does its data_source {source!r}, so nothing would score it. "
                f"{suggest(source, self.environments.named)} Or set reward.function."
            )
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
        return self.default is not single_turn or self.has_tools or bool(self.environments.classes)

    @property
    def has_tools(self) -> bool:
        return bool(self.toolbox.schemas) or any(kind.schemas for kind in self.environments.classes)

    def template_kwargs(self, task: JsonObject) -> Options:
        if environment := self.environments.of(task):
            schemas = self.environments.schemas(environment)
        else:
            schemas = [] if self.of(task) is single_turn else self.toolbox.schemas
        return {"tools": schemas} if schemas else {}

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
            messages: Messages = [{"role": "tool", "content": result.content} for result in results]
            for message in messages:
                conversation.toolbox_use.add(message)
            if not conversation.observe(messages):
                return
