"""Preference pairs, tokenized as TRL does it.

A pair is one episode: the rejected response is a branch from the end of the prompt. So the prompt is computed
once, and nothing that divides a batch can part the two responses.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy

from archspan.batch.episode import Branch, Episode, Ids, Prompt, common_length
from archspan.chat import Rendered
from archspan.chat.messages import Messages
from archspan.data import images
from archspan.data.dataset import (
    MAX_CHARACTERS_PER_TOKEN,
    NO_PLACE_FOR_SYSTEM_PROMPT,
    Dataset,
    Record,
    located,
    make_prompt,
)
from archspan.data.pair_rows import PairRow, parse_pair
from archspan.data.readers import Part
from archspan.data.rows import CHOSEN, Row
from archspan.errors import UserError

# A reward model that was trained on plain rows gets this, so that a chat reaches it as such a row did.
PLAIN_TEMPLATE = """\
{{%- set text = messages | map(attribute='content') | join -%}}
{{%- if not text.startswith({bos!r}) -%}}{{{{ {bos!r} }}}}{{%- endif -%}}
{{{{ text }}}}
{{%- if not text.endswith(eos_token) -%}}{{{{ eos_token }}}}{{%- endif -%}}"""


@dataclass
class PairRecord(Record):
    """`rendered` and `ids` are the prompt's alone. The lists have the chosen side, and then the rejected one."""

    is_plain: bool = False
    margin: float = 0.0
    texts: list[str] = field(default_factory=list)  # with the prompt; dropped once they are encoded
    sequences: list[Ids] = field(default_factory=list)  # their ids


class PairDataset(Dataset):
    """For DPO: every token after the prompt counts."""

    longest_pair = 0  # tokens of a prompt and both its responses
    identical = 0  # pairs whose responses are the same
    plain_rows = 0

    def _check_template(self) -> None:
        """A pair needs no turn to be found in the template's text."""

    @property
    def _required_column(self) -> str:
        return CHOSEN

    def _read(self, number: int, where: str, values: object, part: Part) -> PairRecord:
        pair = parse_pair(values, part.folder, self.config)
        self._require_vision(pair.row)
        prompt, *texts = self._plain_texts(pair) if pair.is_plain else self._chat_texts(pair)
        for text in texts:
            self.encoder.check_marks(text, len(pair.row.images))
            text.encode()  # raises on half of a surrogate pair
        return PairRecord(
            number, where, pair.row, Rendered(prompt), is_plain=pair.is_plain, margin=pair.margin, texts=texts
        )

    def _plain_texts(self, pair: PairRow) -> list[str]:
        if self.config.system_prompt is not None:
            raise UserError(NO_PLACE_FOR_SYSTEM_PROMPT)
        prompt, eos = cast(str, pair.row.text), self.encoder.tokenizer.eos_token
        if not eos:
            raise UserError(
                "its responses are plain text, and the tokenizer has no eos_token to end them with."
            )
        responses = cast(list[str], pair.responses)
        return [prompt, *(prompt + response.removesuffix(eos) + eos for response in responses)]

    def _chat_texts(self, pair: PairRow) -> list[str]:
        row, renderer = pair.row, self.encoder.chat
        chats = [row.messages + response for response in cast(list[Messages], pair.responses)]
        if self.config.system_prompt is not None:
            inserted = [self._insert_system_prompt(chat) for chat in (row.messages, *chats) if chat]
            if not all(inserted):
                self.own_system_prompts += 1
        prompt = self._opened(row) if row.messages else ""
        return [prompt, *(renderer.text(chat, row.template_kwargs) for chat in chats)]

    def _opened(self, row: Row) -> str:
        template = self.encoder.chat.template
        return template.render(template.adapt(row.messages), True, row.template_kwargs)

    def _add(self, records: Sequence[Record]) -> None:
        max_characters = self.config.max_prompt_tokens * MAX_CHARACTERS_PER_TOKEN
        for record in cast(Sequence[PairRecord], records):
            with located(record.where):
                if max(map(len, record.texts)) > max_characters:
                    self._skip_overlong(record)
                    continue
                record.ids, *record.sequences = (
                    numpy.array(ids, numpy.int32) for ids in self._encode(record)
                )
                sizes = [images.measure(image, self.config) for image in record.row.images]
                added = sum(map(self.encoder.image_tokens, sizes))
                length = added + max(map(len, record.sequences))
                if length > self.config.max_prompt_tokens:
                    self._skip_overlong(record)
                    continue
                shared = self._shared(record)
            self.longest_pair = max(self.longest_pair, added + sum(map(len, record.sequences)) - shared)
            self.identical += numpy.array_equal(record.sequences[0], record.sequences[1])
            self.plain_rows += record.is_plain
            record.texts = []
            self._keep(record, length, sizes)

    def _encode(self, record: PairRecord) -> list[list[int]]:
        return self.encoder.tokenize(
            [record.rendered.text, *record.texts], add_special_tokens=record.is_plain
        )

    def _shared(self, record: PairRecord) -> int:
        """Where the responses start. A prompt's last token can merge with the first of a response."""
        shared = min(common_length(record.ids, ids) for ids in record.sequences)
        if not shared:
            raise UserError(
                f"it has no prompt, or one that merges into its responses' first token. Give a "
                f"{self.config.prompt_key!r}, or start chosen and rejected with the same words or messages."
            )
        if any(len(ids) == shared for ids in record.sequences):
            raise UserError("one of its responses comes to no tokens in the chat template.")
        self.encoder.check_marks(
            self.encoder.decode(record.ids[:shared], special=True) if record.row.images else "",
            len(record.row.images),
        )
        return shared

    def chat(self, index: int) -> Episode:
        record = cast(PairRecord, self.record(index))
        prompt, shared = make_prompt(record, self.encoder), self._shared(record)
        prompt = replace(prompt, ids=prompt.ids[: shared + prompt.added_by_images])
        chosen, rejected = (ids[shared:] for ids in record.sequences)
        return _pair(prompt, chosen, rejected, parent=len(prompt.ids) - 1)


class ScoredPairDataset(PairDataset):
    """For a reward model: only the output at each side's last token counts."""

    @property
    def pad_id(self) -> int | None:
        tokenizer = self.encoder.tokenizer
        return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    @property
    def plain_template(self) -> str:
        return PLAIN_TEMPLATE.format(bos=self.encoder.added_bos)

    def _require_vision(self, row: Row) -> None:
        if row.images:
            raise UserError("it has images, and a reward model reads only text. Remove them.")

    def _encode(self, record: PairRecord) -> list[list[int]]:
        """As `reward.model` encodes an episode."""
        bos = self.encoder.added_bos if record.is_plain else ""
        sides = self.encoder.tokenize([bos + text.removeprefix(bos) for text in record.texts])
        pad_id = self.pad_id
        for ids in sides:
            # transformers scores the last token that is not padding.
            while len(ids) > 1 and ids[-1] == pad_id:
                ids.pop()
        return [sides[0], *sides]

    def _shared(self, record: PairRecord) -> int:
        return common_length(*record.sequences)

    def chat(self, index: int) -> Episode:
        """A token's output belongs to the token after it, so each side gets one more, which is never computed."""
        record = cast(PairRecord, self.record(index))
        shared = self._shared(record)
        chosen, rejected = (numpy.append(ids, numpy.int32(0)) for ids in record.sequences)
        prompt = Prompt(chosen[: max(1, shared)], row=record.number)
        episode = _pair(prompt, chosen[len(prompt.ids) :], rejected[shared:], shared - 1, only_last=True)
        episode.per_token["margin"] = numpy.full(len(episode.response_ids), record.margin, numpy.float32)
        return episode


def _pair(prompt: Prompt, chosen: Ids, rejected: Ids, parent: int, only_last: bool = False) -> Episode:
    ids = numpy.concatenate([chosen, rejected])
    mask = numpy.full(len(ids), not only_last)
    mask[[len(chosen) - 1, -1]] = True
    is_rejected = (numpy.arange(len(ids)) >= len(chosen)).astype(numpy.int64)
    branches = (Branch(len(chosen), parent),)
    return Episode(prompt, ids, mask, branches=branches, per_token={"is_rejected": is_rejected})
