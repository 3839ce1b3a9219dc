"""Plays an episode: its agent talks to the model, and then the rewards score what was said."""

import asyncio
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from archspan.config.rollout import RolloutConfig
from archspan.data.encoder import Encoder
from archspan.errors import RunError, UserError
from archspan.rewards.pool import Started
from archspan.rewards.score import NOT_APPLICABLE, Score, as_number, read_score, weighted_sum
from archspan.rollout.activity import Activity
from archspan.rollout.busy import BusyClock
from archspan.rollout.conversation import Conversation
from archspan.rollout.gateway import Gateway
from archspan.rollout.request import Generator, Request
from archspan.rollout.reward_arguments import RowFacts
from archspan.rollout.user_code import UserCode

NO_REWARD = (
    "Nothing gives a reward: the agent returned no number and rewarded no turn, and reward.function is not "
    "set. Return a number from the agent, or set reward.function. With a teacher, set teacher.use_reward=false."
)
RAN_OUT = Score(None, {}, "The agent raised an error at rollout.max_new_tokens or rollout.max_turns.")


class Played(NamedTuple):
    conversation: Conversation
    returned: Score  # by the agent, or why it failed
    started: Started | None = None  # its reward functions' calls, if it gets any


@dataclass
class Runner:
    config: RolloutConfig
    generator: Generator
    encoder: Encoder
    user_code: UserCode
    gateway: Gateway
    has_seen_reward: bool = False
    busy: BusyClock[str] = field(default_factory=BusyClock)  # with `tools` and with `reward`

    async def play(self, opening: Request, row: RowFacts) -> Played:
        """Must be a task of its own. `opening` is the episode's first request, with all of its room."""
        conversation = Conversation(
            opening, self.generator, self.encoder, self.config.max_turns, self.gateway
        )
        conversation.prompt_text = row.record.row.text
        try:
            with self._timing_tools(conversation):
                returned = await self._run_agent(conversation)
        finally:
            conversation.close()
        functions = self.user_code.functions_for(opening.prompt.task)
        if functions and returned.error in (None, NOT_APPLICABLE.error, RAN_OUT.error):
            rewards = self.user_code.rewards
            started = rewards.start(row.describe(conversation, rewards.needs), functions)
            return Played(conversation, returned, started)
        return Played(conversation, returned)

    def _timing_tools(self, conversation: Conversation) -> AbstractContextManager[None]:
        if not self.user_code.agents.has_turns:
            return nullcontext()
        return conversation.reporting_work(partial(self.busy.mark, "tools", conversation))

    async def _run_agent(self, conversation: Conversation) -> Score:
        activity = Activity()
        activity.adopt()
        result = None
        try:
            async with asyncio.timeout(self.config.agent_timeout_s) as conversation.deadline:
                result = await self.user_code.agents.of(conversation.row_task)(conversation)
        except (UserError, RunError):
            raise
        except asyncio.CancelledError:
            activity.end()
            raise
        except (Exception, SystemExit):
            activity.end()
            if conversation.deadline.expired():
                return Score(None, {}, "The agent took longer than rollout.agent_timeout_s.")
            if conversation.ran_out and conversation.turns:
                return RAN_OUT
            return Score(None, {}, traceback.format_exc())
        if not conversation.turns:
            return Score(
                None, {}, "The agent ended without calling generate() or sending a request to base_url."
            )
        # Beside a reward function, a dict without a score is such as a framework's last state.
        is_score = isinstance(result, dict) and ("score" in result or not self.user_code.rewards.signatures)
        if is_score or as_number(result) is not None:
            return read_score(result, "An agent that returns its reward")
        return NOT_APPLICABLE  # such as its last reply

    async def score(self, group: Sequence[Played]) -> list[Score]:
        rewards = self.user_code.rewards
        group = self._with_lowest_for_those_that_ran_out(group)
        totals = iter(rewards.finish([played.started for played in group if played.started]))
        scores = []
        for played in group:
            of_functions = await asyncio.wrap_future(next(totals)) if played.started else NOT_APPLICABLE
            scores.append(self._total(played, of_functions))
        self.has_seen_reward |= any(score.value is not None for score in scores)
        if not self.has_seen_reward and all(score.error == NO_REWARD for score in scores):
            raise UserError(NO_REWARD)
        return scores

    def _with_lowest_for_those_that_ran_out(self, group: Sequence[Played]) -> list[Played]:
        """To leave them out would let an agent escape a low reward by looping."""
        values = [played.returned.value for played in group if played.returned.value is not None]
        config = self.user_code.rewards.config
        lowest = NOT_APPLICABLE
        if values or not (config.functions or config.model):
            lowest = Score(min([0.0, *values]), {}, None)
        return [
            played._replace(returned=lowest) if played.returned == RAN_OUT else played for played in group
        ]

    def _total(self, played: Played, of_functions: Score) -> Score:
        conversation, config = played.conversation, self.user_code.rewards.config
        parts = [(None, 1.0, of_functions), ("agent" if config.functions else None, 1.0, played.returned)]
        if conversation.turn_rewards:
            of_turns = read_score(sum(value for _, value in conversation.turn_rewards), "reward_turn()")
            parts.append(("turn_rewards", 1.0, of_turns))
        total = weighted_sum(parts)
        has_failed = total.value is None and total != NOT_APPLICABLE
        if has_failed and played.started and not self.user_code.needs_reward:
            return Score(0.0, {"unscored": 1.0}, None)  # a reward that is only reported chooses no episodes
        if total != NOT_APPLICABLE:
            return total
        if config.model:  # the controller adds its score
            return Score(0.0, {}, None)
        if not self.user_code.needs_reward:  # the teacher alone trains
            return Score(0.0, {}, None)
        if config.functions:
            return total
        return Score(None, {}, NO_REWARD)
