"""Finds turns inside a conversation that was rendered whole.

Templates rewrite earlier turns (dropping reasoning, merging tool replies), so the rendering of a prefix
is not a prefix of the rendering. But it has as many stop tokens, and turns are found by counting those.
"""

from typing import Any

from archspan.data.encoder import Encoder, Messages
from archspan.errors import UserError


def _stops(encoder: Encoder, ids: list[int]) -> list[int]:
    return [index for index, token in enumerate(ids) if token in encoder.stop_ids]


def _ids(encoder: Encoder, messages: Messages, opened: bool, options: dict[str, Any]) -> list[int]:
    return encoder.tokenize([encoder.render(messages, opened, **options)])[0]


def assistant_turns(
    encoder: Encoder, messages: Messages, whole: list[int], options: dict[str, Any]
) -> list[tuple[int, int]]:
    """For each assistant turn: which stop token ends it, and its length with that token."""
    stops, turns = _stops(encoder, whole), []
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if index == 0:
            raise UserError("it starts with an assistant turn, which answers nothing.")
        before = _ids(encoder, messages[:index], True, options)
        earlier = _stops(encoder, before)
        count = len(_stops(encoder, _ids(encoder, messages[: index + 1], False, options)))
        if not len(earlier) < count <= len(stops):
            raise UserError(
                "the chat template ends an assistant turn with none of the model's stop tokens, so the model "
                "could not learn to stop. Add that token to eos_token_id in generation_config.json."
            )
        start = stops[len(earlier) - 1] + 1 if earlier else 0
        for token in before[earlier[-1] + 1 if earlier else 0 :]:  # the header that sampling would be given
            if whole[start] != token:
                break
            start += 1
        turns.append((count - 1, stops[count - 1] + 1 - start))
    if not turns:
        raise UserError("it has no assistant turn to learn from.")
    return turns


def loss_mask(encoder: Encoder, ids: list[int], turns: list[tuple[int, int]]) -> list[int]:
    """`ids` may have had its images expanded since the turns were found."""
    stops, mask = _stops(encoder, ids), [0] * len(ids)
    for stop, length in turns:
        mask[stops[stop] + 1 - length : stops[stop] + 1] = [1] * length
    return mask


def reply_ids(encoder: Encoder, replies: Messages, options: dict[str, Any]) -> list[int]:
    """What the template puts between an assistant's stop token and its next turn, around these replies."""
    opening = [{"role": "user", "content": "."}, {"role": "assistant", "content": "."}]
    count = len(_stops(encoder, _ids(encoder, opening, False, options)))
    # A reply that spells out a special token must not be able to end its turn, or to stand for an image.
    replies = [reply | {"content": encoder.defused(reply["content"])} for reply in replies]
    whole = _ids(encoder, [*opening, *replies], True, options)
    if not count:
        raise UserError("The chat template ends an assistant turn with none of the model's stop tokens.")
    return whole[_stops(encoder, whole)[count - 1] + 1 :]
