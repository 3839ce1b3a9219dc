"""Rows that are checked and encoded once, and kept on disk so that memory does not grow with them."""

import itertools
import os
import pickle
import tempfile
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from archspan.config.schema import DataConfig
from archspan.data import images, turns
from archspan.data.encoder import Encoder
from archspan.data.readers import read_parts
from archspan.data.rows import Row, check_answer, parse_row
from archspan.episode import Episode, Prompt
from archspan.errors import UserError, some

MAX_CHARACTERS_PER_TOKEN = 100  # longer text is overlong without being tokenised


@dataclass
class Record:
    number: int
    where: str
    row: Row
    text: str
    ids: list[int] = field(default_factory=list)
    turns: list[tuple[int, int]] = field(default_factory=list)


@contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    except UnicodeEncodeError:
        raise UserError(f"{where}: it has half of a surrogate pair, which is not text.") from None


class Dataset:
    """Prompts for RL or, with `whole_chats`, conversations for SFT. Rows count on from file to file."""

    def __init__(
        self,
        sources: Sequence[str],
        split: str,
        encoder: Encoder,
        whole_chats: bool = False,
        needs_answer: bool = False,
        template_kwargs: Callable[[dict[str, Any]], dict[str, Any]] = lambda task: {},
    ) -> None:
        self.encoder, self.whole_chats, self.needs_answer = encoder, whole_chats, needs_answer
        self.config: DataConfig = encoder.config
        self.template_kwargs = template_kwargs  # further ones, from a row's task
        self.overlong = array("q")  # the numbers of the rows that were skipped
        self.overlong_by_source: Counter[str] = Counter()
        self.wrapped = 0  # string prompts that became a user's message
        self.longest = 0
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the data set
        self._ends = array("q", [0])
        self._checksum = 0
        for batch in itertools.batched(self._records(sources, split), 256):
            self._add(batch)
        self._spool.flush()
        if sources and not len(self):
            raise UserError(
                f"All {len(self.overlong):,} rows of {some(sources)} are longer than data.max_prompt_tokens "
                f"({self.config.max_prompt_tokens}). Raise it."
            )

    def _records(self, sources: Sequence[str], split: str) -> Iterator[Record]:
        number = 0
        for source in sources:
            first = number
            for part in read_parts(source, self.config.prompt_key, split):
                for index, (place, values) in enumerate(part.rows):
                    where = f"{part.name}, {place}" + (f" (row {index})" if place.startswith("line") else "")
                    with located(where):
                        row = parse_row(values, part.folder, self.config)
                        if not self.whole_chats:
                            check_answer(row.task["ground_truth"])
                        row.template_kwargs |= self.template_kwargs(row.task)
                        record = Record(number, where, row, self._text(row))
                    row.task["data_source"] = row.task["data_source"] or part.data_source
                    yield record
                    number += 1
            if number == first:
                raise UserError(f"{source} has no rows.")

    def _text(self, row: Row) -> str:
        if self.needs_answer and row.task["ground_truth"] is None:
            raise UserError(
                "it has no answer for the reward's ground_truth. Give an `answer` column, name another in "
                "data.answer_key, or give ground_truth a default in the reward function."
            )
        if row.images and not self.encoder.processor:
            raise UserError("it has images, but the model is a text model. Use a vision-language model.")
        if self.whole_chats:
            text = self.encoder.render(row.messages, False, **row.template_kwargs)
        else:
            text = self.encoder.prompt_text(row)
            self.wrapped += row.text is not None and not self.encoder.is_raw(row)
        self.encoder.check_marks(text, len(row.images))
        text.encode()
        return text

    def _add(self, records: Sequence[Record]) -> None:
        limit = self.config.max_prompt_tokens
        most = limit * MAX_CHARACTERS_PER_TOKEN
        encoded = self.encoder.tokenize(
            [record.text if len(record.text) <= most else "" for record in records]
        )
        for record, ids in zip(records, encoded, strict=True):
            with located(record.where):
                sizes = [images.measure(image, self.config) for image in record.row.images]
                length = len(ids) + sum(map(self.encoder.image_tokens, sizes))
                if length > limit or len(record.text) > most:
                    if self.config.overlong == "error":
                        raise UserError(
                            f"it is longer than data.max_prompt_tokens ({limit}). "
                            "Raise that, or set data.overlong=skip."
                        )
                    self.overlong.append(record.number)
                    self.overlong_by_source[str(record.row.task["data_source"])] += 1
                    continue
                if not ids:
                    raise UserError("it comes to no tokens.")
                if self.whole_chats:
                    record.turns = turns.assistant_turns(
                        self.encoder, record.row.messages, ids, record.row.template_kwargs
                    )
            record.ids, record.text = ids, record.text if sizes else ""
            self.longest = max(self.longest, length)
            self._ends.append(self._ends[-1] + self._spool.write(pickle.dumps(record)))
            embedded = [
                zlib.crc32(image) if isinstance(image, bytes) else image.name for image in record.row.images
            ]
            # Not the ids: some templates write today's date into every prompt.
            content = (record.number, record.row.messages, record.row.task["ground_truth"], sizes, embedded)
            self._checksum = zlib.crc32(ascii(content).encode(), self._checksum)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def fingerprint(self) -> str:
        """Depends on what is trained on, not on the files' names or formats."""
        return f"{len(self)}:{self._checksum:08x}"

    def record(self, index: int) -> Record:
        start, end = self._ends[index], self._ends[index + 1]
        return pickle.loads(os.pread(self._spool.fileno(), end - start, start))

    def prompt(self, index: int) -> Prompt:
        """Images are decoded here, once for a whole group."""
        record = self.record(index)
        row = record.row
        prompt = Prompt(record.ids, {}, record.number, row.messages, row.task, row.template_kwargs)
        if row.images:
            with located(record.where):
                prompt.pictures = [images.decode(image, self.config) for image in row.images]
                prompt.ids, prompt.images = self.encoder.with_images(record.text, prompt.pictures)
            prompt.unexpanded, prompt.added_by_images = record.ids, len(prompt.ids) - len(record.ids)
        return prompt

    def chat(self, index: int) -> Episode:
        """A conversation as an episode whose response starts at the first assistant turn."""
        prompt = self.prompt(index)
        mask = turns.loss_mask(self.encoder, prompt.ids, self.record(index).turns)
        start, stop = max(1, mask.index(1)), len(mask) - mask[::-1].index(1)
        response = prompt.ids[start:stop]
        if prompt.images:
            return Episode(prompt, response, mask[start:stop], overlap=len(prompt.ids) - start)
        prompt.ids = prompt.ids[:start]
        return Episode(prompt, response, mask[start:stop])
