"""Describes an episode to its reward functions. Only what they name is computed."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from itertools import dropwhile

from archspan.batch.episode import Prompt
from archspan.chat import Messages
from archspan.data.dataset import Record
from archspan.data.encoder import Encoder
from archspan.rewards.signature import EPISODE_NAMES, TrainerState
from archspan.rollout.conversation import Conversation
from archspan.types import JsonObject


@dataclass(frozen=True)
class RowFacts:
    """What the episodes of a group have in common."""

    record: Record
    prompt: Prompt
    encoder: Encoder
    trainer_state: TrainerState

    def _common(self) -> JsonObject:
        row, task = self.record.row, self.prompt.task
        given = row.messages if row.text is None else row.text
        columns, prompt_key = task["extra_info"], self.encoder.config.prompt_key
        if prompt_key not in EPISODE_NAMES:
            columns = columns | {prompt_key: given}
        return task | {
            "prompt": given,
            "prompt_messages": row.messages,
            "images": self.prompt.pictures,
            "reward_model": {"ground_truth": task["ground_truth"]},
            "trainer_state": self.trainer_state,
            "columns": columns,
        }

    def describe(self, conversation: Conversation, needs: Collection[str]) -> JsonObject:
        text, episode = cache(conversation.response_text), cache(conversation.episode)

        def completion_messages() -> Messages:
            return _completion_messages(conversation, text)

        costly: dict[str, Callable[[], object]] = {
            "solution_str": text,
            "completion": text,
            "own_text": conversation.own_text,
            "messages": lambda: conversation.chat,
            "completion_messages": completion_messages,
            "trl_completion": completion_messages if self.record.row.text is None else text,
            "prompt_ids": lambda: episode().prompt.ids.tolist(),
            "response_ids": lambda: episode().response_ids.tolist(),
            "completion_ids": lambda: episode().response_ids.tolist(),
            "response_mask": lambda: episode().response_mask.astype(int).tolist(),
        }
        return {
            **self._common(),
            "finish_reason": conversation.finish_reason,
            "extra_info": conversation.row_task["extra_info"] | conversation.extra_info,
            **{name: compute() for name, compute in costly.items() if name in needs},
        }

    def describe_trial(self, response: str) -> JsonObject:
        """As if the model had said `response`, for a dry run."""
        ids = self.encoder.tokenizer.encode(response, add_special_tokens=False)
        said = [{"role": "assistant", "content": response}]
        return {
            **self._common(),
            **dict.fromkeys(("solution_str", "completion", "own_text"), response),
            **dict.fromkeys(("response_ids", "completion_ids"), ids),
            "finish_reason": "stop",
            "messages": [*self.record.row.messages, *said],
            "completion_messages": said,
            "trl_completion": said if self.record.row.text is None else response,
            "prompt_ids": self.prompt.ids.tolist(),
            "response_mask": [1] * len(ids),
        }


def _completion_messages(conversation: Conversation, text: Callable[[], str]) -> Messages:
    """One plain turn keeps its <think> block in its content, where TRL's functions look for it."""
    chat, prompt = conversation.chat, conversation.opening_messages
    if conversation.turns == 1 and not chat[-1].get("tool_calls"):
        return [{"role": "assistant", "content": text()}]
    if len(chat) > len(prompt) and chat[: len(prompt)] == prompt:
        chat = chat[len(prompt) :]
    return list(dropwhile(lambda message: message["role"] != "assistant", chat))
