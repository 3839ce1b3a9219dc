"""Scores episodes with a sequence classifier, which reads them through its own template and tokenizer."""

import math
from collections.abc import Sequence
from itertools import takewhile

from archspan.batch.episode import Episode, Prompt, by_group
from archspan.bridge import AutoBridge
from archspan.chat.messages import text_of
from archspan.config.schema import Config, DataConfig
from archspan.data.encoder import Encoder
from archspan.engine.protocol import Head
from archspan.workers.group import Workers
from archspan.workers.roles import REWARD_MODEL


class RewardModel:
    def __init__(self, bridge: AutoBridge, config: Config) -> None:
        self.encoder = Encoder(bridge.source.folder, DataConfig(train=config.data.train))
        self.pad_id, self.weight = bridge.config.pad_token_id, config.reward.model_weight

    def _ids(self, episode: Episode) -> list[int]:
        """A classifier sees no images, so a message keeps only its text."""
        messages = [message | {"content": text_of(message)} for message in episode.prompt.messages]
        first, *rest = episode.transcript or [{"role": "assistant", "content": episode.response}]
        if messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
            words, said = messages.pop()["content"], first["content"]  # the model went on from these words
            if episode.transcript and "<think>" in words:
                said = said.removeprefix("<think>")
            first = first | {"content": words + said}
        messages += [first, *rest]
        if self.encoder.templater.chat_template:
            ids = self.encoder.tokenize([self.encoder.chat.text(messages, {})])[0]
        else:
            ids = self.encoder.tokenizer("".join(message["content"] for message in messages))["input_ids"]
        while (
            len(ids) > 1 and ids[-1] == self.pad_id
        ):  # transformers scores the last token that is not padding
            ids.pop()
        return ids

    def add_scores(self, episodes: Sequence[Episode], workers: Workers) -> None:
        groups = by_group(episode for episode in episodes if episode.reward is not None)
        inputs = []
        for group in groups:
            sequences = [self._ids(episode) for episode in group]
            shared = Prompt(
                [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, zip(*sequences, strict=False))]
            )
            for ids in sequences:
                inputs.append(
                    Episode(shared, ids[len(shared.ids) :]) if len(shared.ids) else Episode(Prompt(ids), [])
                )
        outputs = workers.forward(REWARD_MODEL, inputs, Head("values", last_token_only=True))
        for episode, output in zip((e for group in groups for e in group), outputs, strict=True):
            score = output["values"].item()
            if episode.reward is not None and math.isfinite(score):
                episode.reward += self.weight * score
                episode.reward_metrics["model"] = score
            else:
                episode.reward, episode.reward_error = None, f"The reward model's score is {score}."
