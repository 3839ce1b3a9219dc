"""Chooses each row's environment, plays an episode in it, and closes it whatever happens."""

import asyncio
import concurrent.futures
import contextlib
import sys
from typing import Any

from archspan.chat import Messages
from archspan.config.rollout import RolloutConfig
from archspan.errors import UserError, printable, suggest
from archspan.rollout.activity import Activity
from archspan.rollout.blocking import call_either
from archspan.rollout.content import Content, as_content, as_parts
from archspan.rollout.conversation import Conversation
from archspan.rollout.environment_class import Action, EnvironmentClass, first_observation, given_messages
from archspan.rollout.reply import Reply
from archspan.rollout.tools import Toolbox
from archspan.types import JsonObject

CANCEL_S = 2  # for a cancelled episode to reach its `close`


class Environments:
    def __init__(self, config: RolloutConfig, toolbox: Toolbox) -> None:
        self.config, self.toolbox = config, toolbox
        specs = config.environments or {}
        self.for_all = EnvironmentClass(specs) if isinstance(specs, str) else None
        self.named = {} if isinstance(specs, str) else {name: EnvironmentClass(specs[name]) for name in specs}
        self.classes = [self.for_all] if self.for_all else list(self.named.values())
        self._open: dict[asyncio.Task[Any], concurrent.futures.Future[None]] = {}  # done once it is closed
        self._warned: set[str] = set()
        for kind in self.classes:
            names = [schema["function"]["name"] for schema in self.schemas(kind)]
            if twice := [name for name in names if names.count(name) > 1]:
                raise UserError(f"{kind.name} has two tools named {twice[0]}, counting rollout.tools.")

    def of(self, task: JsonObject) -> EnvironmentClass | None:
        if not self.named:
            return self.for_all
        name = task["extra_info"].get("environment")
        if name is None or name == "":
            return self.named.get(str(task.get("data_source")))
        if str(name) not in self.named:
            raise UserError(
                f"its environment is {name!r:.60}, which rollout.environments does not have. "
                f"{suggest(str(name), self.named)}"
            )
        return self.named[str(name)]

    def schemas(self, kind: EnvironmentClass) -> list[JsonObject]:
        """The tools that its rows are shown."""
        return kind.schemas if kind.step_answers_calls else [*self.toolbox.schemas, *kind.schemas]

    async def play(self, kind: EnvironmentClass, conversation: Conversation) -> dict[str, float]:
        """An agent, once it is given `kind`."""
        task, activity = asyncio.current_task(), Activity()
        assert task is not None
        activity.adopt()
        episode = _Episode(kind, conversation, self.toolbox)
        self._open[task] = concurrent.futures.Future()
        has_failed = True
        try:
            result = await episode.play()
            has_failed = False
            return result
        finally:
            # A task of its own goes on if this one is cancelled again.
            closing = asyncio.create_task(self._close(episode, activity, has_failed))
            closing.add_done_callback(lambda _: self._open.pop(task).set_result(None))
            with contextlib.nullcontext() if has_failed else conversation.clock_stopped():
                await asyncio.shield(closing)

    async def _close(self, episode: "_Episode", activity: Activity, has_failed: bool) -> None:
        call = asyncio.create_task(episode.close())
        # Unlike a timeout, `wait` returns even if `close` ignores its cancellation.
        await asyncio.wait([call], timeout=self.config.close_timeout_s)
        problem = call.result() if call.done() else "took longer than rollout.close_timeout_s, and was ended"
        call.cancel()
        if problem or has_failed:
            activity.end()
        if problem and episode.kind.name not in self._warned:
            self._warned.add(episode.kind.name)
            print(printable(f"{episode.kind.name}: `close` {problem}. This is said once."), file=sys.stderr)

    def close(self) -> None:
        """From another thread than the loop's: ends the episodes under way, and waits for their `close`."""
        unclosed = self._open.copy()
        for task in unclosed:
            task.get_loop().call_soon_threadsafe(task.cancel)
        concurrent.futures.wait(unclosed.values(), self.config.close_timeout_s + CANCEL_S)


class _Episode:
    def __init__(self, kind: EnvironmentClass, conversation: Conversation, toolbox: Toolbox) -> None:
        self.kind, self.conversation, self.toolbox = kind, conversation, toolbox
        self.instance: Any = None
        self.metrics: dict[str, float] = {}

    async def play(self) -> dict[str, float]:
        kind, conversation = self.kind, self.conversation
        row, seed = conversation.row(), conversation.group_seed
        # Not in a thread, where a cancelled episode would lose an instance that must be closed.
        self.instance = kind.with_row(kind.create, row, seed)()
        self._begin(first_observation(await call_either(kind.with_row(self.instance.reset, row, seed))))
        self.tools = kind.tools_of(self.instance)
        while messages := await self._answer(await conversation.generate()):
            if not conversation.observe(messages):
                break
        final = await call_either(self.instance.get_reward) if hasattr(self.instance, "get_reward") else None
        if "score" in self.metrics:  # that name is the reward's
            self.metrics["environment_score"] = self.metrics["score"]
        return self.metrics | {"score": kind.read_reward(final)}

    def _begin(self, observation: object) -> None:
        if observation is None or (isinstance(observation, str | list) and not observation):
            return
        opening = _opening(self.conversation.messages, observation)
        if opening != self.conversation.messages:
            self.conversation.begin_with(opening)

    async def _answer(self, reply: Reply) -> Messages:
        """What the model is told next. Nothing ends the episode."""
        kind = self.kind
        calls = reply.tool_calls if reply.finish_reason == "stop" else ()
        if calls and not kind.step_answers_calls and (self.tools or self.toolbox.tools):
            return await self._run_tools(reply)
        if not kind.has_step:
            return []
        step = kind.read_step(await call_either(self.instance.step, Action.of(reply)))
        self.conversation.reward_turn(step.reward)
        self.metrics |= step.metrics
        if step.done:
            return []
        if step.observation is None or (isinstance(step.observation, list) and not step.observation):
            raise UserError(f"{kind.name}: `step` gave no observation, though it is not done.")
        role = "tool" if calls and kind.step_answers_calls else "user"
        return given_messages(step.observation) or [{"role": role, "content": as_content(step.observation)}]

    async def _run_tools(self, reply: Reply) -> Messages:
        """In order, and on the last turn too, since they change the environment's state."""
        conversation, messages = self.conversation, []
        for index, call in enumerate(reply.tool_calls):
            result = await self.toolbox.run(call, conversation.task, index, self.tools)
            if result.reward is not None:
                conversation.extra_info.setdefault("tool_rewards", []).append(result.reward)
            messages.append({"role": "tool", "content": result.content})
            conversation.toolbox_use.add(messages[-1])
        return messages

    async def close(self) -> str | None:
        """Gives what went wrong."""
        try:
            if hasattr(self.instance, "close"):
                await call_either(self.instance.close)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return f"raised {type(error).__name__}: {error}"
        return None


def _opening(prompt: Messages, observation: object) -> Messages:
    """Messages take the place of the row's, but for its system message. All else follows the row's."""
    if messages := given_messages(observation):
        if prompt and prompt[0]["role"] == "system" and messages[0]["role"] != "system":
            return [prompt[0], *messages]
        return messages
    content = as_content(observation)
    if not prompt or prompt[-1]["role"] != "user":
        return [*prompt, {"role": "user", "content": content}]
    # Some templates refuse two user messages in a row.
    return [*prompt[:-1], prompt[-1] | {"content": _joined(prompt[-1]["content"], content)}]


def _joined(first: Content, second: Content) -> Content:
    if first == second:  # `reset` gave the row's own words back
        return first
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [*as_parts(first), *as_parts("\n\n"), *as_parts(second)]
