"""Turns prompts into scored episodes: a coroutine for each, on an event loop beside the main thread."""

import asyncio
import threading
import traceback
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from typing import Any

from archspan.batch.episode import Episode
from archspan.config.rollout import RolloutConfig
from archspan.data.encoder import Encoder
from archspan.errors import RunError, UserError
from archspan.rewards.pool import RewardPool
from archspan.rollout.activity import Activity, DaemonThreads, track_processes
from archspan.rollout.agents import Agents
from archspan.rollout.backend import Backend
from archspan.rollout.conversation import Conversation
from archspan.rollout.request import Request

WIND_DOWN_S = 2


class EventLoop:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(DaemonThreads())
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()

    def start[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def close(self) -> None:
        async def wind_down() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            self.loop.stop()

        self.start(wind_down())
        self.thread.join(WIND_DOWN_S)  # so that cancelled agents end what they started


class Runner:
    def __init__(
        self, config: RolloutConfig, backend: Backend, encoder: Encoder, agents: Agents, rewards: RewardPool
    ) -> None:
        self.config, self.backend, self.encoder, self.agents, self.rewards = (
            config,
            backend,
            encoder,
            agents,
            rewards,
        )
        self.events = EventLoop()
        track_processes()

    def submit(self, openings: Sequence[Request]) -> Future[list[Episode]]:
        """Returns once every episode has made its first request, so that they are sampled as one batch."""

        async def start() -> list[asyncio.Task[Episode]]:
            tasks = [asyncio.create_task(self._episode(opening)) for opening in openings]
            await asyncio.sleep(0)
            return tasks

        async def finish(tasks: list[asyncio.Task[Episode]]) -> list[Episode]:
            return await asyncio.gather(*tasks)

        return self.events.start(finish(self._promptly(start())))

    def check_alive(self) -> None:
        self._promptly(asyncio.sleep(0))

    def _promptly[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return self.events.start(coroutine).result(self.config.agent_timeout_s)
        except TimeoutError:
            raise RunError(
                "An agent has blocked the event loop for rollout.agent_timeout_s. "
                "Move slow work into a tool, or into asyncio.to_thread."
            ) from None

    async def _episode(self, opening: Request) -> Episode:
        conversation = Conversation(opening, self.backend, self.encoder, self.config.max_turns)
        task, failure = opening.prompt.task, None
        activity = Activity()
        activity.adopt()
        try:
            async with asyncio.timeout(self.config.agent_timeout_s) as conversation.deadline:
                await self.agents.of(task)(conversation)
        except (UserError, RunError):
            raise
        except asyncio.CancelledError:
            activity.end()
            raise
        except (Exception, SystemExit):
            activity.end()
            timed_out = conversation.deadline.expired()
            failure = (
                "The agent took longer than rollout.agent_timeout_s." if timed_out else traceback.format_exc()
            )
        episode = conversation.episode()
        if failure or not episode.turns:
            episode.reward_error = failure or "The agent ended without calling generate()."
            return episode
        arguments = task | {
            "solution_str": episode.response,
            "own_text": conversation.own_text(),  # what the built-in rewards judge
            "finish_reason": episode.finish_reason,
            "extra_info": task["extra_info"] | conversation.extra_info,
        }
        score = await asyncio.wrap_future(self.rewards.submit(arguments))
        episode.reward, episode.reward_metrics, episode.reward_error = score
        return episode
