"""Episodes as a sequence classifier reads them, through its own template and tokenizer."""

from collections.abc import Sequence
from pathlib import Path

import numpy

from archspan.batch.episode import Episode, Prompt, common_length
from archspan.chat import Messages
from archspan.chat.messages import text_of
from archspan.config.schema import DataConfig
from archspan.data.encoder import Encoder
from archspan.model_config import load_model_config
from archspan.rollout.conversation import Conversation


class RewardModelInputs:
    def __init__(self, folder: Path, data: DataConfig) -> None:
        self.encoder = Encoder(folder, DataConfig(train=data.train))
        model = load_model_config(folder)
        self.pad_id: int | None = model.pad_token_id

    def of(self, group: Sequence[Conversation]) -> list[Episode]:
        """What the sequences start with becomes their prompt, so that the planner keeps them together."""
        sequences = [numpy.array(self._ids(_chat(conversation)), dtype=numpy.int32) for conversation in group]
        shared = min(common_length(sequences[0], ids) for ids in sequences)
        if not shared:
            return [Episode(Prompt(ids), []) for ids in sequences]
        prompt = Prompt(sequences[0][:shared])
        return [Episode(prompt, ids[shared:]) for ids in sequences]

    def _ids(self, messages: Messages) -> list[int]:
        if self.encoder.templater.chat_template:
            ids = self.encoder.tokenize([self.encoder.chat.text(messages, {})])[0]
        else:
            ids = self.encoder.tokenizer("".join(message["content"] for message in messages))["input_ids"]
        # transformers scores the last token that is not padding.
        while len(ids) > 1 and ids[-1] == self.pad_id:
            ids.pop()
        return ids


def _chat(conversation: Conversation) -> Messages:
    """A classifier sees no images, so a message keeps only its text."""
    messages = [message | {"content": text_of(message)} for message in conversation.opening_messages]
    transcript = conversation.transcript()
    first, *rest = transcript or [{"role": "assistant", "content": conversation.response_text()}]
    if messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        words, said = messages.pop()["content"], first["content"]  # the model went on from these words
        if transcript and "<think>" in words:
            said = said.removeprefix("<think>")
        first = first | {"content": words + said}
    return [*messages, first, *rest]
