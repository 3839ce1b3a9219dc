"""Plays one episode: its agent talks to the model, and then the reward scores what was said."""

import asyncio
import traceback
from dataclasses import dataclass

from archspan.config.rollout import RolloutConfig
from archspan.data.encoder import Encoder
from archspan.errors import RunError, UserError
from archspan.rewards.pool import Score
from archspan.rollout.activity import Activity
from archspan.rollout.conversation import Conversation
from archspan.rollout.request import Generator, Request
from archspan.rollout.user_code import UserCode


@dataclass(frozen=True)
class Runner:
    config: RolloutConfig
    generator: Generator
    encoder: Encoder
    user_code: UserCode

    async def play(self, opening: Request) -> tuple[Conversation, Score]:
        """Must be a task of its own. `opening` is the episode's first request, with all of its room."""
        conversation = Conversation(opening, self.generator, self.encoder, self.config.max_turns)
        if failure := await self._run_agent(conversation):
            return conversation, Score(None, {}, failure)
        arguments = conversation.task | {
            "solution_str": conversation.response_text(),
            "finish_reason": conversation.finish_reason,
            "extra_info": conversation.task["extra_info"] | conversation.extra_info,
        }
        # Decoding is most of what a long episode costs here.
        if "own_text" in self.user_code.rewards.required:
            arguments["own_text"] = conversation.own_text()
        return conversation, await asyncio.wrap_future(self.user_code.rewards.submit(arguments))

    async def _run_agent(self, conversation: Conversation) -> str | None:
        """Gives the reason if the episode cannot be scored."""
        activity = Activity()
        activity.adopt()
        try:
            async with asyncio.timeout(self.config.agent_timeout_s) as conversation.deadline:
                await self.user_code.agents.of(conversation.task)(conversation)
        except (UserError, RunError):
            raise
        except asyncio.CancelledError:
            activity.end()
            raise
        except (Exception, SystemExit):
            activity.end()
            if conversation.deadline.expired():
                return "The agent took longer than rollout.agent_timeout_s."
            return traceback.format_exc()
        return None if conversation.turns else "The agent ended without calling generate()."
