"""Text and images to token ids, by the model's own template, tokenizer and processor."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy
import torch
import transformers
from PIL import Image
from torch import Tensor

from archspan.batch.episode import Ids, PlacedImage, Prompt, common_length
from archspan.chat import Messages, Rendered, Renderer, Turn
from archspan.chat.grammar import TAG
from archspan.chat.messages import Message, text_of
from archspan.chat.template import ASKED, CALLED, PROBE_TOOL, REPLIED, Template
from archspan.config.schema import DataConfig
from archspan.data.later_images import (
    IMAGE_PART,
    count_images,
    digest,
    is_image,
    is_same,
    pictures_in,
    thumbnail,
    with_tool_images_apart,
)
from archspan.data.rows import Row
from archspan.errors import UserError, suggest
from archspan.model_config import load_model_config
from archspan.types import HfConfig, HfProcessor, HfTokenizer

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
REASONING_TAGS = ("<think>", "</think>")


class _Described(NamedTuple):
    """A later image, but for the tower's inputs."""

    text: str  # what its mark becomes
    picture: Image.Image
    thumbnail: bytes


class Encoder:
    def __init__(
        self,
        folder: Path,
        config: DataConfig,
        sees_images: bool = False,
        stop_tokens: Sequence[str | int] = (),
    ) -> None:
        self.config = config
        self.template_name = config.chat_template or "The model's chat template"
        try:
            loader = transformers.AutoProcessor if sees_images else transformers.AutoTokenizer
            self.templater: HfTokenizer | HfProcessor = loader.from_pretrained(
                folder, trust_remote_code=False
            )
        except Exception as error:  # transformers raises many kinds
            if "trust_remote_code" in str(error):
                raise UserError(
                    f"The tokenizer in {folder} is code from the model's folder, which is never run. Convert it once "
                    "to a tokenizer.json, and remove auto_map from tokenizer_config.json. docs/bridge.md shows how."
                ) from error
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"The tokenizer or processor in {folder} did not load: {reason}") from error
        self.processor: HfProcessor | None = self.templater if sees_images else None
        self.tokenizer: HfTokenizer = self.templater.tokenizer if sees_images else self.templater
        if not self.tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise UserError(f"{folder} has no tokenizer files. Copy them in from the base model.")
        if config.chat_template:
            try:
                self.templater.chat_template = Path(config.chat_template).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeDecodeError) as error:
                raise UserError(f"data.chat_template cannot be read: {error}") from None
        self.templater.chat_template = self.templater.chat_template or self.tokenizer.chat_template
        self._check_processor_options()
        model_config = load_model_config(folder)
        self.model_config = model_config
        self.vocab_size: int = model_config.get_text_config().vocab_size
        self.chat = Renderer(Template(self.templater, sees_images, config.template_kwargs))
        self.stop_ids = _stop_ids(folder, model_config, self.tokenizer) | set(
            map(self._stop_token, stop_tokens)
        )
        if config.string_prompts == "chat":
            self.stop_ids |= self._ends_of_turns()
        self.special = tuple(
            token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special
        )
        self._is_unspoken = numpy.zeros(self.vocab_size, dtype=bool)
        for token_id, token in self.tokenizer.added_tokens_decoder.items():
            if token.special and token.content not in REASONING_TAGS and token_id < self.vocab_size:
                self._is_unspoken[token_id] = True
        self._image_tokens: dict[tuple[int, int], int] = {}
        # The later images that are in use, by their pixels' digest.
        self._contents: WeakValueDictionary[bytes, Prompt] = WeakValueDictionary()
        self._descriptions: WeakKeyDictionary[Prompt, _Described] = WeakKeyDictionary()

    def _single_id(self, text: str) -> int | None:
        token_id = self.tokenizer.convert_tokens_to_ids(text)
        if token_id is not None and self.tokenizer.convert_ids_to_tokens(token_id) == text:
            return token_id
        ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        return ids[0] if len(ids) == 1 and self.decode(ids, special=True) == text else None

    def _stop_token(self, token: str | int) -> int:
        token_id = token if isinstance(token, int) else self._single_id(token)
        if token_id is None or token_id >= self.vocab_size:
            raise UserError(
                f"rollout.stop_tokens: {token!r} is not one token of this model. Give its text or id."
            )
        return token_id

    def _ends_of_turns(self) -> set[int]:
        """The template's, where the model's files name none of them, as a base model's do not."""
        try:
            grammar = self.chat.grammar({})
        except UserError:  # it is refused only by what needs its turns
            return set()
        ends = []
        if grammar.call_closer not in grammar.footer:
            ends.append(grammar.call_closer)
        tags = TAG.findall(grammar.final_footer)
        if not any(self._single_id(tag) in self.stop_ids for tag in tags):
            ends.append(tags[-1])
        ids = (self._single_id(tag) for tag in ends)
        return {token_id for token_id in ids if token_id is not None and token_id < self.vocab_size}

    def check_template(self, with_tools: bool = False) -> None:
        """Refuse a template whose turns, or calls, do not read back, or at whose end the model would not stop."""
        try:
            self.chat.check_chat()
            if with_tools:
                self.chat.check_tools()
            footer = self.chat.grammar({}).final_footer
            if self.stop_ids.isdisjoint(self.tokenize([footer])[0]):
                raise UserError(
                    f"it ends an assistant turn with {footer!r}, which holds none of the model's stop tokens, so the "
                    "model could not learn to stop. End it with one, or name its last token in rollout.stop_tokens."
                )
        except UserError as error:
            raise UserError(f"{self.template_name} cannot be used: {error}") from None

    def _check_processor_options(self) -> None:
        known = self.processor.image_processor.valid_kwargs.__annotations__ if self.processor else {}
        for name in self.config.processor_kwargs:
            if name not in known:
                raise UserError(
                    f"data.processor_kwargs: this model's processor has no {name}. {suggest(name, known)}"
                )

    def is_raw(self, row: Row) -> bool:
        """Whether a string prompt is used as it is, and not as a user's message."""
        return row.text is not None and (
            self.config.string_prompts == "raw"
            or not self.templater.chat_template
            or row.text.startswith(self.special)
        )

    def prompt(self, row: Row) -> Rendered:
        if row.text is None or not self.is_raw(row):
            return self.chat.prompt(row.messages, row.template_kwargs)
        # A template writes its own BOS. Raw text gets the tokenizer's, unless it has one already.
        return Rendered(self.added_bos + row.text.removeprefix(self.added_bos))

    @cached_property
    def added_bos(self) -> str:
        """What the tokenizer puts before a text, if anything."""
        bos = self.tokenizer.bos_token
        return bos if bos and self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id] else ""

    def continuation(self, prompt: Prompt, turn: Turn, stop_id: int | None, replies: Messages) -> Prompt:
        """What lies between a sampled turn and the model's next. Without a `stop_id`, the turn was cut off."""
        pictures = self._pictures_in(replies, prompt)
        replies = self._with_images_shown([self._defused_message(reply) for reply in replies])
        system = [message for message in prompt.messages[:1] if message["role"] in ("system", "developer")]
        ended_with = None if stop_id is None else self.decode([stop_id], special=True)
        before, text = self.chat.after_turn(system, turn, ended_with, replies, prompt.template_kwargs)
        return self._encoded(text, pictures, before)

    def rewritten(self, prompt: Prompt, messages: Messages) -> Prompt:
        """A prompt for another chat on the row of `prompt`."""
        pictures = self._pictures_in(messages, prompt)
        defused = [
            message if message in prompt.messages else self._defused_message(message) for message in messages
        ]
        text = self.chat.prompt(self._with_images_shown(defused), prompt.template_kwargs).text
        context = self._with_images_of(prompt, text, pictures) or self._encoded(text, pictures)
        return replace(
            context,
            row=prompt.row,
            messages=messages,
            task=prompt.task,
            template_kwargs=prompt.template_kwargs,
        )

    def _with_images_of(self, row: Prompt, text: str, pictures: list[Image.Image]) -> Prompt | None:
        """The text, if it starts as the row's prompt does until past its last image. Then it shares those images."""
        count = len(row.pictures)
        if not row.images or count > len(pictures) or not all(map(is_same, row.pictures, pictures)):
            return None
        mark = self._image_marks[0]
        marked = numpy.array(self.tokenize([text])[0], dtype=numpy.int32)
        places = numpy.flatnonzero(marked == self.tokenizer.convert_tokens_to_ids(mark))
        if len(places) != len(pictures):
            return None
        # It is cut before the next mark, or the white space with which that image's tokens may merge.
        stop = len(marked) if count == len(places) else places[count]
        while stop < len(marked) and self.decode(marked[stop - 1 : stop], special=True).isspace():
            stop -= 1
        shared = common_length(marked[:stop], row.unexpanded)
        if shared <= places[count - 1] + 1:
            return None
        head = Prompt(
            numpy.concatenate([row.ids[: shared + row.added_by_images], marked[shared:stop]]),
            pictures=row.pictures,
            unexpanded=marked[:stop],
            added_by_images=row.added_by_images,
            later_images=row.placed_images(self.model_config.image_token_id),
        )
        if stop == len(marked):
            return head
        rest = self.decode(marked[stop:], special=True)
        tail = self._encoded(rest, pictures[count:], self.decode(marked[stop - 1 : stop], special=True))
        return head.joined(tail) if tail.ids_with_marks() == marked[stop:].tolist() else None

    def _pictures_in(self, messages: Messages, prompt: Prompt) -> list[Image.Image]:
        if not any([count_images(message) for message in messages]):  # noqa: C419 - it checks every part
            return []
        if self.processor is None:
            raise UserError(
                "A message has an image, but the model is a text model. Use a vision-language model, or send text."
            )
        return pictures_in(messages, prompt, self.config)

    def _defused_message(self, message: Message) -> Message:
        """Text that spells out a special token must not be able to end its turn, or to stand for an image.

        The model's own turns keep theirs, but for an image's.
        """
        tokens = self._image_marks if message["role"] == "assistant" else self.special
        if count_images(message):
            parts = []
            for are_images, run in groupby(message["content"], is_image):
                if are_images:
                    parts += [IMAGE_PART for _ in run]
                else:
                    text = "".join(part["text"] for part in run)
                    parts.append({"type": "text", "text": _defused(text, tokens)})
            return message | {"content": parts}
        text = _defused(text_of(message), tokens)
        if message["role"] == "assistant" and text == text_of(message):
            return message
        return message | {"content": text}

    @cached_property
    def _image_marks(self) -> tuple[str, ...]:
        """What a template writes for an image, and the placeholder that it becomes."""
        if self.processor is None:
            return ()
        placeholder = self.tokenizer.convert_ids_to_tokens(self.model_config.image_token_id)
        return str(self.processor.image_token), placeholder

    def _with_images_shown(self, messages: Messages) -> Messages:
        in_results = any(message["role"] == "tool" and count_images(message) for message in messages)
        return with_tool_images_apart(messages) if in_results and not self._shows_tool_images else messages

    @cached_property
    def _shows_tool_images(self) -> bool:
        chat = [ASKED, CALLED, REPLIED | {"content": [IMAGE_PART]}]
        return self._image_marks[0] in self.chat.template.probe(chat, True, {"tools": [PROBE_TOOL]})

    def _encoded(self, text: str, pictures: list[Image.Image], before: str = "") -> Prompt:
        """`text` has a mark for each picture, and follows the tag `before`."""
        marked = self._tokenize_after(before, text)
        if self.processor is None:
            return Prompt(marked)
        first, *after_marks = text.split(self._image_marks[0])
        if len(after_marks) != len(pictures):
            raise UserError(
                f"{self.template_name} writes {len(after_marks)} image marks for {len(pictures)} images, so the "
                "model would not see them as they were given. Put images in a user's or a tool's message."
            )
        if not pictures:
            return Prompt(marked)
        # As a processor does, since an image's tokens can merge with the white space around them.
        processed = [self._processed(picture) for picture in pictures]
        expanded = first
        for (own, _), rest in zip(processed, after_marks, strict=True):
            expanded += own.text + rest
        ids = numpy.array(self._tokenize_after(before, expanded), dtype=numpy.int32)
        return Prompt(
            ids,
            pictures=[own.picture for own, _ in processed],
            unexpanded=marked,
            added_by_images=len(ids) - len(marked),
            later_images=self._placed(ids, processed),
        )

    def _tokenize_after(self, tag: str, text: str) -> list[int]:
        """Some tokenizers put a space before a text's first word, so it is encoded after the tag that it follows."""
        tag_ids, ids = self.tokenize([tag, tag + text])
        if ids[: len(tag_ids)] == tag_ids:
            return ids[len(tag_ids) :]
        return self.tokenize([text])[0]

    def _processed(self, picture: Image.Image) -> tuple[_Described, Prompt]:
        """Once for as long as any episode holds it, so that a picture which is sent again costs no memory."""
        name = digest(picture)
        if (content := self._contents.get(name)) is not None:
            return self._descriptions[content], content
        ids, inputs = self.with_images(self._image_marks[0], [picture])
        text = self.decode(ids, special=True)
        found = numpy.flatnonzero(numpy.array(ids) == self.model_config.image_token_id)
        is_per_token = any(key in TOKEN_TYPES or key == "cross_attention_mask" for key in inputs)
        if is_per_token or len(found) == 0 or self.tokenize([text])[0] != ids:
            raise UserError(
                "This model's processor cannot encode an image apart from its text, so it takes images only in "
                "a row's prompt."
            )
        content = self._contents[name] = Prompt(ids[found[0] : found[-1] + 1], inputs)
        self._descriptions[content] = _Described(text, picture, thumbnail(picture))
        return self._descriptions[content], content

    def _placed(self, ids: Ids, processed: list[tuple[_Described, Prompt]]) -> tuple[PlacedImage, ...]:
        """Each image at its tokens, with no placeholder left over."""
        places = numpy.flatnonzero(ids == self.model_config.image_token_id)
        placed = []
        for described, content in processed:
            start = int(places[0]) if len(places) else len(ids)
            image = PlacedImage(start, content, content.content_hash, described.thumbnail)
            if not numpy.array_equal(ids[image.start : image.stop], image.content.ids):
                break
            placed.append(image)
            places = places[places >= image.stop]
        if len(places) or len(placed) < len(processed):
            raise UserError("The chat's image tokens are not those of its images. Remove any from its text.")
        return tuple(placed)

    def spoken(self, ids: numpy.ndarray) -> str:
        """Sampled ids as text, without any special tokens but those around reasoning."""
        return self.decode(ids[~self._is_unspoken[ids]], special=True)

    def defused(self, text: str) -> str:
        """The text with a zero-width space inside each special token, which makes it plain text."""
        return _defused(text, self.special)

    def tokenize(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[list[int]]:
        return self._encode(texts, add_special_tokens)["input_ids"]

    def tokenize_rendered(self, chats: Sequence[Rendered]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """Each text's ids, and the ranges of them that are trained."""
        encoded = self._encode([chat.text for chat in chats])
        if not self.tokenizer.is_fast and any(chat.trained for chat in chats):
            raise UserError(
                "SFT needs to know where each token lies, so the model must have a tokenizer.json."
            )
        results = []
        for index, (chat, ids) in enumerate(zip(chats, encoded["input_ids"], strict=True)):
            trained = chat.trained_tokens(encoded.encodings[index].offsets) if chat.trained else []
            results.append((ids, trained))
        return results

    def _encode(self, texts: Sequence[str], add_special_tokens: bool = False) -> "transformers.BatchEncoding":
        encoded = self.tokenizer(
            list(texts), add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )
        largest = max((max(ids) for ids in encoded["input_ids"] if ids), default=0)
        if largest >= self.vocab_size:
            raise UserError(
                f"The tokenizer gives {self.decode([largest], special=True)!r} the id {largest}, but the model has "
                f"only {self.vocab_size} embeddings. Use the model's own tokenizer, or resize its embeddings."
            )
        return encoded

    def decode(self, ids: Sequence[int] | numpy.ndarray, special: bool = False) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=not special)

    def with_images(self, text: str, pictures: list[Image.Image]) -> tuple[list[int], dict[str, Tensor]]:
        """The ids with each image's placeholders, and what the vision tower takes."""
        assert self.processor is not None
        options = copy.deepcopy(self.config.processor_kwargs)
        try:
            output = self.processor(
                text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt", **options
            )
        except ValueError as error:
            raise UserError(f"the model's processor refuses its images: {error}") from None
        ids, vision_inputs = output["input_ids"], {}
        for name, value in output.items():
            if name in TOKEN_TYPES:
                if self._says_more_than_ids(name, value, ids):
                    vision_inputs[name] = value
            elif name not in ("input_ids", "attention_mask"):
                vision_inputs[name] = _as_tensor(name, value)
        return ids[0].tolist(), vision_inputs

    def _says_more_than_ids(self, name: str, types: Tensor, ids: Tensor) -> bool:
        """Token types that only mark the placeholders are made again where they are needed."""
        model = getattr(transformers, self.model_config.architectures[0])
        if name not in inspect.signature(model.forward).parameters:
            return False
        if not types.any():
            raise UserError(
                f"the processor's {name} mark no image, so the model reads its prompt in both directions."
            )
        return not torch.equal(types != 0, ids == self.model_config.image_token_id)

    def image_tokens(self, size: tuple[int, int]) -> int:
        """How many tokens an image of this size adds to its one mark."""
        if size not in self._image_tokens:
            assert self.processor is not None
            ids, _ = self.with_images(str(self.processor.image_token), [Image.new("RGB", size)])
            self._image_tokens[size] = len(ids) - 1
        return self._image_tokens[size]

    def check_marks(self, text: str, count: int) -> None:
        if not self.processor:
            return
        mark = str(self.processor.image_token)
        # A row's own <image> becomes the model's mark only if the row has images.
        has_stray_mark = count == 0 and "<image>" in text
        if text.count(mark) != count or has_stray_mark:
            raise UserError(
                f"it has {count} images for {max(text.count(mark), text.count('<image>'))} image marks."
            )


def _defused(text: str, tokens: Sequence[str]) -> str:
    for token in tokens:
        text = text.replace(token, f"{token[0]}\u200b{token[1:]}")
    return text


def _as_tensor(name: str, value: object) -> Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"the model's processor gives a {name} that is not one tensor.") from None


def _stop_ids(folder: Path, config: HfConfig, tokenizer: HfTokenizer) -> frozenset[int]:
    """Every id that the model, its generation config or its tokenizer calls an end."""
    holders = [tokenizer, config, config.get_text_config()]
    if (folder / "generation_config.json").exists():
        holders.append(transformers.GenerationConfig.from_pretrained(folder))
    stop_ids: set[int] = set()
    for holder in holders:
        eos = getattr(holder, "eos_token_id", None)
        if isinstance(eos, list):
            stop_ids.update(eos)
        elif eos is not None:
            stop_ids.add(eos)
    return frozenset(stop_ids)
