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

from archspan.batch.episode import Episode, Prompt
from archspan.chat import Rendered
from archspan.config.schema import DataConfig
from archspan.data import images
from archspan.data.encoder import Encoder
from archspan.data.readers import read_parts
from archspan.data.rows import Row, check_answer, parse_row
from archspan.errors import UserError, some

MAX_CHARACTERS_PER_TOKEN = 100  # longer text is overlong without being tokenised


@dataclass
class Record:
    number: int
    where: str
    row: Row
    rendered: Rendered
    ids: list[int] = field(default_factory=list)
    trained: list[tuple[int, int]] = field(default_factory=list)  # ranges of the ids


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
        self.dropped: Counter[str] = Counter()  # rows, by what the template does not show of them
        self.longest = 0
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the data set
        self._ends = array("q", [0])
        self._checksum = self._task_checksum = 0
        if whole_chats and sources:
            encoder.check_template()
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

    def _text(self, row: Row) -> Rendered:
        if self.needs_answer and row.task["ground_truth"] is None:
            raise UserError(
                "it has no answer for the reward's ground_truth. Give an `answer` column, name another in "
                "data.answer_key, or give ground_truth a default in the reward function."
            )
        if row.images and not self.encoder.processor:
            raise UserError("it has images, but the model is a text model. Use a vision-language model.")
        # Here `data_source` is still the row's own, and not yet a file's name.
        self._task_checksum = zlib.crc32(ascii(_comparable(row.task)).encode(), self._task_checksum)
        if self.whole_chats:
            rendered = self.encoder.chat.chat(row.messages, row.template_kwargs)
        else:
            rendered = self.encoder.prompt(row)
            self.wrapped += row.text is not None and not self.encoder.is_raw(row)
        self.encoder.check_marks(rendered.text, len(row.images))
        rendered.text.encode()
        return rendered

    def _add(self, records: Sequence[Record]) -> None:
        limit = self.config.max_prompt_tokens
        most = limit * MAX_CHARACTERS_PER_TOKEN
        encoded = self.encoder.tokenize_rendered(
            [record.rendered if len(record.rendered.text) <= most else Rendered("") for record in records]
        )
        for record, (ids, trained) in zip(records, encoded, strict=True):
            with located(record.where):
                sizes = [images.measure(image, self.config) for image in record.row.images]
                length = len(ids) + sum(map(self.encoder.image_tokens, sizes))
                if length > limit or len(record.rendered.text) > most:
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
            self.dropped.update(record.rendered.dropped)
            record.ids, record.trained = ids, trained
            record.rendered = Rendered(record.rendered.text if sizes else "")  # only images are encoded again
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

    def task_fingerprint(self) -> str:
        """The same for the other columns, which the reward and the template get."""
        return f"{self._task_checksum:08x}"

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
                prompt.ids, prompt.images = self.encoder.with_images(record.rendered.text, prompt.pictures)
            prompt.unexpanded, prompt.added_by_images = record.ids, len(prompt.ids) - len(record.ids)
        return prompt

    def chat(self, index: int) -> Episode:
        """A conversation as an episode whose response starts at the first assistant turn."""
        prompt = self.prompt(index)
        mask = self.loss_mask(self.record(index), prompt)
        start, stop = max(1, mask.index(1)), len(mask) - mask[::-1].index(1)
        response = prompt.ids[start:stop]
        if prompt.images:
            return Episode(prompt, response, mask[start:stop], overlap=len(prompt.ids) - start)
        prompt.ids = prompt.ids[:start]
        return Episode(prompt, response, mask[start:stop])

    def loss_mask(self, record: Record, prompt: Prompt) -> list[int]:
        """Over the prompt's ids, in which each image's mark has become its placeholders."""
        mask, ids = [0] * len(prompt.ids), record.ids
        marks: list[int] = []
        if prompt.pictures:
            mark = self.encoder.tokenizer.convert_tokens_to_ids(str(self.encoder.templater.image_token))
            marks = [index for index, token in enumerate(ids) if token == mark]
        for start, stop in record.trained:
            before = (picture for picture, at in zip(prompt.pictures, marks, strict=False) if at < start)
            expected = start + sum(self.encoder.image_tokens(picture.size) for picture in before)
            # An image's tokens can merge with the white space around them.
            nearby = sorted(range(-2 * len(marks), 2 * len(marks) + 1), key=abs)
            starts = (expected + shift for shift in nearby)
            found = next((at for at in starts if prompt.ids[at : at + stop - start] == ids[start:stop]), None)
            if found is None:
                raise UserError(
                    f"{record.where}: an assistant's turn holds an image, which cannot be trained."
                )
            mask[found : found + stop - start] = [1] * (stop - start)
        return mask


def _comparable(value: Any) -> Any:
    """Without what a file's format decides: the order of keys, and whether an empty column is there."""
    if isinstance(value, dict):
        return sorted((str(key), _comparable(inner)) for key, inner in value.items() if inner is not None)
    return [_comparable(inner) for inner in value] if isinstance(value, list | tuple) else value
