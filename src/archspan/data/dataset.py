"""Rows that are checked and encoded once, and kept on disk so that memory does not grow with them."""

import itertools
import os
import pickle
import tempfile
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy
from numpy.typing import NDArray

from archspan.batch.episode import Episode, Prompt
from archspan.chat import Rendered
from archspan.chat.messages import Messages, Options
from archspan.config.schema import DataConfig
from archspan.data import images
from archspan.data.encoder import Encoder
from archspan.data.readers import Part, read_parts
from archspan.data.rows import Row, check_answer, parse_row
from archspan.errors import UserError, some
from archspan.types import JsonObject

MAX_CHARACTERS_PER_TOKEN = 100  # longer text is overlong without being tokenised
NO_PLACE_FOR_SYSTEM_PROMPT = (
    "its prompt is used as it is, without a chat template, so it has no place for data.system_prompt. "
    "Give the prompt as messages, or write that text into it."
)


@dataclass
class Record:
    """A checked and encoded row. It is cheap to pickle, and `make_prompt` needs nothing else of the data set."""

    number: int
    where: str  # its file and line, for errors
    row: Row
    rendered: Rendered  # once encoded, only a row with images keeps its text
    # With one mark for each image.
    ids: NDArray[numpy.int32] = field(default_factory=lambda: numpy.empty(0, numpy.int32))
    trained: list[tuple[int, int]] = field(default_factory=list)  # ranges of the ids


@contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    except UnicodeEncodeError:
        raise UserError(f"{where}: it has half of a surrogate pair, which is not text.") from None


def make_prompt(record: Record, encoder: Encoder) -> Prompt:
    """Images are decoded here, once for a whole group."""
    row = record.row
    prompt = Prompt(
        record.ids,
        row=record.number,
        messages=row.messages,
        task=dict(row.task),
        template_kwargs=row.template_kwargs,
    )
    if not row.images:
        return prompt
    with located(record.where):
        pictures = [images.decode(image, encoder.config) for image in row.images]
        expanded_ids, vision_inputs = encoder.with_images(record.rendered.text, pictures)
    return replace(
        prompt,
        ids=expanded_ids,
        images=vision_inputs,
        pictures=pictures,
        unexpanded=prompt.ids,
        added_by_images=len(expanded_ids) - len(record.ids),
    )


class Dataset:
    """Prompts for RL or, with `whole_chats`, conversations for SFT. Rows count on from file to file."""

    def __init__(
        self,
        sources: Sequence[str],
        split: str,
        encoder: Encoder,
        whole_chats: bool = False,
        needs_answer: Callable[[JsonObject], bool] = lambda task: False,
        template_kwargs: Callable[[JsonObject], Options] = lambda task: {},
    ) -> None:
        self.encoder = encoder
        self.whole_chats = whole_chats
        self.needs_answer = needs_answer  # by a row's task
        self.config: DataConfig = encoder.config
        self.template_kwargs = template_kwargs  # further ones, from a row's task
        self.overlong = array("q")  # the numbers of the rows that were skipped
        self.overlong_by_source: Counter[str] = Counter()
        self.indices_by_source: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
        self.own_system_prompts = 0  # rows that keep theirs in place of data.system_prompt
        self.wrapped = 0  # string prompts that became a user's message
        self.dropped: Counter[str] = Counter()  # rows, by what the template does not show of them
        self.longest = 0
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the data set
        self._ends = array("q", [0])  # record i lies between bytes _ends[i] and _ends[i + 1] of the spool
        self._checksum = self._task_checksum = 0
        if sources:
            self._check_template()
        for batch in itertools.batched(self._records(sources, split), 256):
            self._add(batch)
        self._spool.flush()
        if sources and not len(self):
            raise UserError(
                f"All {len(self.overlong):,} rows of {some(sources)} are longer than data.max_prompt_tokens "
                f"({self.config.max_prompt_tokens}). Raise it."
            )

    def _check_template(self) -> None:
        if self.whole_chats:
            self.encoder.check_template()

    @property
    def _required_column(self) -> str:
        return self.config.prompt_key

    def _records(self, sources: Sequence[str], split: str) -> Iterator[Record]:
        number = 0
        for source in sources:
            first = number
            for part in read_parts(source, self._required_column, split):
                for index, (place, values) in enumerate(part.rows):
                    where = f"{part.name}, {place}"
                    if place.startswith("line"):
                        where += f" (row {index})"
                    with located(where):
                        record = self._read(number, where, values, part)
                    # Until here `data_source` is the row's own, and not a file's name.
                    task = record.row.task
                    self._task_checksum = zlib.crc32(ascii(_comparable(task)).encode(), self._task_checksum)
                    task["data_source"] = task["data_source"] or part.data_source
                    yield record
                    number += 1
            if number == first:
                raise UserError(f"{source} has no rows.")

    def _read(self, number: int, where: str, values: object, part: Part) -> Record:
        row = parse_row(values, part.folder, self.config)
        self._add_system_prompt(row)
        if not self.whole_chats:
            check_answer(row.task["ground_truth"])
        task = {**row.task, "data_source": row.task["data_source"] or part.data_source}
        self._require_answer(task)
        row.template_kwargs |= self.template_kwargs(task)
        return Record(number, where, row, self._render(row))

    def _add_system_prompt(self, row: Row) -> None:
        if self.config.system_prompt is None:
            return
        if not self.whole_chats and self.encoder.is_raw(row):
            raise UserError(NO_PLACE_FOR_SYSTEM_PROMPT)
        if not self._insert_system_prompt(row.messages):
            self.own_system_prompts += 1

    def _insert_system_prompt(self, messages: Messages) -> bool:
        """False if the chat has its own."""
        if messages[0]["role"] in ("system", "developer"):
            return False
        messages.insert(0, {"role": "system", "content": self.config.system_prompt})
        return True

    def _require_answer(self, task: JsonObject) -> None:
        if task["ground_truth"] is None and self.needs_answer(task):
            raise UserError(
                "it has no answer for the reward's ground_truth. Give an `answer` column, name another in "
                "data.answer_key, or give ground_truth a default in the reward function."
            )

    def _require_vision(self, row: Row) -> None:
        if row.images and not self.encoder.processor:
            raise UserError("it has images, but the model is a text model. Use a vision-language model.")

    def _render(self, row: Row) -> Rendered:
        self._require_vision(row)
        if self.whole_chats:
            rendered = self.encoder.chat.chat(row.messages, row.template_kwargs)
        else:
            rendered = self.encoder.prompt(row)
            if row.text is not None and not self.encoder.is_raw(row):
                self.wrapped += 1
        self.encoder.check_marks(rendered.text, len(row.images))
        rendered.text.encode()  # raises on half of a surrogate pair
        return rendered

    def _add(self, records: Sequence[Record]) -> None:
        limit = self.config.max_prompt_tokens
        max_characters = limit * MAX_CHARACTERS_PER_TOKEN
        encoded = self.encoder.tokenize_rendered(
            [
                record.rendered if len(record.rendered.text) <= max_characters else Rendered("")
                for record in records
            ]
        )
        for record, (ids, trained) in zip(records, encoded, strict=True):
            with located(record.where):
                sizes = [images.measure(image, self.config) for image in record.row.images]
                length = len(ids) + sum(map(self.encoder.image_tokens, sizes))
                if length > limit or len(record.rendered.text) > max_characters:
                    self._skip_overlong(record)
                    continue
                if not ids:
                    raise UserError("it comes to no tokens.")
            self.dropped.update(record.rendered.dropped)
            record.ids = numpy.array(ids, numpy.int32)
            record.trained = trained
            self._keep(record, length, sizes)

    def _keep(self, record: Record, length: int, image_sizes: list[tuple[int, int]]) -> None:
        # Only images are encoded again.
        record.rendered = Rendered(record.rendered.text if image_sizes else "")
        self.longest = max(self.longest, length)
        self.indices_by_source[str(record.row.task["data_source"])].append(len(self))
        written = self._spool.write(pickle.dumps(record))
        self._ends.append(self._ends[-1] + written)
        self._add_to_checksum(record, image_sizes)

    def _skip_overlong(self, record: Record) -> None:
        if self.config.overlong == "error":
            raise UserError(
                f"it is longer than data.max_prompt_tokens ({self.config.max_prompt_tokens}). "
                "Raise that, or set data.overlong=skip."
            )
        self.overlong.append(record.number)
        self.overlong_by_source[str(record.row.task["data_source"])] += 1

    def _add_to_checksum(self, record: Record, image_sizes: list[tuple[int, int]]) -> None:
        row = record.row
        image_keys = [zlib.crc32(image) if isinstance(image, bytes) else image.name for image in row.images]
        # Not the ids: some templates write today's date into every prompt.
        content = (record.number, row.messages, row.task["ground_truth"], image_sizes, image_keys)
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

    def portable_record(self, index: int) -> Record:
        """With its image files read in, for a process on a node that lacks them."""
        record = self.record(index)
        with located(record.where):
            record.row.images = [images.read_bytes(image) for image in record.row.images]
        return record

    def prompt(self, index: int) -> Prompt:
        return make_prompt(self.record(index), self.encoder)

    def chat(self, index: int) -> Episode:
        """A conversation as an episode whose response starts at the first assistant turn."""
        record = self.record(index)
        prompt = make_prompt(record, self.encoder)
        mask = self.loss_mask(record, prompt)
        trained = numpy.flatnonzero(mask)
        start = max(1, int(trained[0]))  # the first token has none before it to be predicted from
        stop = int(trained[-1]) + 1
        response_ids, response_mask = prompt.ids[start:stop], mask[start:stop]
        if prompt.images:
            return Episode(prompt, response_ids, response_mask, overlap=len(prompt.ids) - start)
        return Episode(replace(prompt, ids=prompt.ids[:start]), response_ids, response_mask)

    def loss_mask(self, record: Record, prompt: Prompt) -> NDArray[numpy.bool_]:
        """Over the prompt's ids, in which each image's mark has become its placeholders."""
        ranges = record.trained
        if prompt.pictures:
            ranges = self._trained_after_expansion(record, prompt)
        mask = numpy.zeros(len(prompt.ids), bool)
        for start, stop in ranges:
            mask[start:stop] = True
        return mask

    def _trained_after_expansion(self, record: Record, prompt: Prompt) -> list[tuple[int, int]]:
        """The record's trained ranges, moved past the placeholders of the images before them."""
        mark_id = self.encoder.tokenizer.convert_tokens_to_ids(str(self.encoder.templater.image_token))
        mark_positions = numpy.flatnonzero(record.ids == mark_id)
        added = [self.encoder.image_tokens(picture.size) for picture in prompt.pictures]
        # An image's tokens can merge with the white space on either side of them.
        slack = 2 * len(mark_positions)
        shifts = sorted(range(-slack, slack + 1), key=abs)
        ranges = []
        for start, stop in record.trained:
            images_before = numpy.count_nonzero(mark_positions < start)
            expected = start + sum(added[:images_before])
            turn = record.ids[start:stop]
            for shift in shifts:
                moved = expected + shift
                if numpy.array_equal(prompt.ids[moved : moved + len(turn)], turn):
                    ranges.append((moved, moved + len(turn)))
                    break
            else:
                raise UserError(
                    f"{record.where}: an assistant's turn holds an image, which cannot be trained."
                )
        return ranges


def _comparable(value: object) -> object:
    """Without what a file's format decides: the order of keys, and whether an empty column is there."""
    if isinstance(value, dict):
        return sorted((str(key), _comparable(inner)) for key, inner in value.items() if inner is not None)
    if isinstance(value, list | tuple):
        return [_comparable(inner) for inner in value]
    return value
