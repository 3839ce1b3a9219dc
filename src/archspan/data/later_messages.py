"""Token ids for the messages that an agent adds to its chat, with their images."""

from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import groupby
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy
from PIL import Image

from archspan.batch.episode import Ids, PlacedImage, Prompt, common_length
from archspan.chat import Messages, Turn
from archspan.chat.messages import Message, text_of
from archspan.chat.template import ASKED, CALLED, PROBE_TOOL, REPLIED
from archspan.data.encoder import TOKEN_TYPES, Encoder, defused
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
from archspan.errors import UserError


class _Described(NamedTuple):
    """A later image, but for the tower's inputs."""

    text: str  # what its mark becomes
    picture: Image.Image
    thumbnail: bytes


class LaterMessages:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        # The later images that are in use, by their pixels' digest.
        self._contents: WeakValueDictionary[bytes, Prompt] = WeakValueDictionary()
        self._descriptions: WeakKeyDictionary[Prompt, _Described] = WeakKeyDictionary()

    def continuation(self, prompt: Prompt, turn: Turn, stop_id: int | None, replies: Messages) -> Prompt:
        """What lies between a sampled turn and the model's next. Without a `stop_id`, the turn was cut off."""
        pictures = self._pictures_in(replies, prompt)
        replies = self._with_images_shown([self._defused_message(reply) for reply in replies])
        system = [message for message in prompt.messages[:1] if message["role"] in ("system", "developer")]
        ended_with = None if stop_id is None else self.encoder.decode([stop_id], special=True)
        before, text = self.encoder.chat.after_turn(system, turn, ended_with, replies, prompt.template_kwargs)
        return self._encoded(text, pictures, before)

    def rewritten(self, prompt: Prompt, messages: Messages) -> Prompt:
        """A prompt for another chat on the row of `prompt`."""
        pictures = self._pictures_in(messages, prompt)
        defused = [
            message if message in prompt.messages else self._defused_message(message) for message in messages
        ]
        text = self.encoder.chat.prompt(self._with_images_shown(defused), prompt.template_kwargs).text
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
        marked = numpy.array(self.encoder.tokenize([text])[0], dtype=numpy.int32)
        places = numpy.flatnonzero(marked == self.encoder.tokenizer.convert_tokens_to_ids(mark))
        if len(places) != len(pictures):
            return None
        # It is cut before the next mark, or the white space with which that image's tokens may merge.
        stop = len(marked) if count == len(places) else places[count]
        while stop < len(marked) and self.encoder.decode(marked[stop - 1 : stop], special=True).isspace():
            stop -= 1
        shared = common_length(marked[:stop], row.unexpanded)
        if shared <= places[count - 1] + 1:
            return None
        head = Prompt(
            numpy.concatenate([row.ids[: shared + row.added_by_images], marked[shared:stop]]),
            pictures=row.pictures,
            unexpanded=marked[:stop],
            added_by_images=row.added_by_images,
            later_images=row.placed_images(self.encoder.model_config.image_token_id),
        )
        if stop == len(marked):
            return head
        rest = self.encoder.decode(marked[stop:], special=True)
        tail = self._encoded(
            rest, pictures[count:], self.encoder.decode(marked[stop - 1 : stop], special=True)
        )
        return head.joined(tail) if tail.ids_with_marks() == marked[stop:].tolist() else None

    def _pictures_in(self, messages: Messages, prompt: Prompt) -> list[Image.Image]:
        if not any([count_images(message) for message in messages]):  # noqa: C419 - it checks every part
            return []
        if self.encoder.processor is None:
            raise UserError(
                "A message has an image, but the model is a text model. Use a vision-language model, or send text."
            )
        return pictures_in(messages, prompt, self.encoder.config)

    def _defused_message(self, message: Message) -> Message:
        """Text that spells out a special token must not be able to end its turn, or to stand for an image.

        The model's own turns keep theirs, but for an image's.
        """
        tokens = self._image_marks if message["role"] == "assistant" else self.encoder.special
        if count_images(message):
            parts = []
            for are_images, run in groupby(message["content"], is_image):
                if are_images:
                    parts += [IMAGE_PART for _ in run]
                else:
                    text = "".join(part["text"] for part in run)
                    parts.append({"type": "text", "text": defused(text, tokens)})
            return message | {"content": parts}
        text = defused(text_of(message), tokens)
        if message["role"] == "assistant" and text == text_of(message):
            return message
        return message | {"content": text}

    @cached_property
    def _image_marks(self) -> tuple[str, ...]:
        """What a template writes for an image, and the placeholder that it becomes."""
        if self.encoder.processor is None:
            return ()
        placeholder = self.encoder.tokenizer.convert_ids_to_tokens(self.encoder.model_config.image_token_id)
        return str(self.encoder.processor.image_token), placeholder

    def _with_images_shown(self, messages: Messages) -> Messages:
        in_results = any(message["role"] == "tool" and count_images(message) for message in messages)
        return with_tool_images_apart(messages) if in_results and not self._shows_tool_images else messages

    @cached_property
    def _shows_tool_images(self) -> bool:
        chat = [ASKED, CALLED, REPLIED | {"content": [IMAGE_PART]}]
        return self._image_marks[0] in self.encoder.chat.template.probe(chat, True, {"tools": [PROBE_TOOL]})

    def _encoded(self, text: str, pictures: list[Image.Image], before: str = "") -> Prompt:
        """`text` has a mark for each picture, and follows the tag `before`."""
        marked = self._tokenize_after(before, text)
        if self.encoder.processor is None:
            return Prompt(marked)
        first, *after_marks = text.split(self._image_marks[0])
        if len(after_marks) != len(pictures):
            raise UserError(
                f"{self.encoder.template_name} writes {len(after_marks)} image marks for {len(pictures)} images, "
                "so the model would not see them as they were given. Put images in a user's or a tool's message."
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
        tag_ids, ids = self.encoder.tokenize([tag, tag + text])
        if ids[: len(tag_ids)] == tag_ids:
            return ids[len(tag_ids) :]
        return self.encoder.tokenize([text])[0]

    def _processed(self, picture: Image.Image) -> tuple[_Described, Prompt]:
        """Once for as long as any episode holds it, so that a picture which is sent again costs no memory."""
        name = digest(picture)
        if (content := self._contents.get(name)) is not None:
            return self._descriptions[content], content
        ids, inputs = self.encoder.with_images(self._image_marks[0], [picture])
        text = self.encoder.decode(ids, special=True)
        found = numpy.flatnonzero(numpy.array(ids) == self.encoder.model_config.image_token_id)
        is_per_token = any(key in TOKEN_TYPES or key == "cross_attention_mask" for key in inputs)
        if is_per_token or len(found) == 0 or self.encoder.tokenize([text])[0] != ids:
            raise UserError(
                "This model's processor cannot encode an image apart from its text, so it takes images only in "
                "a row's prompt."
            )
        content = self._contents[name] = Prompt(ids[found[0] : found[-1] + 1], inputs)
        self._descriptions[content] = _Described(text, picture, thumbnail(picture))
        return self._descriptions[content], content

    def _placed(self, ids: Ids, processed: list[tuple[_Described, Prompt]]) -> tuple[PlacedImage, ...]:
        """Each image at its tokens, with no placeholder left over."""
        places = numpy.flatnonzero(ids == self.encoder.model_config.image_token_id)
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


@lru_cache(maxsize=1)
def later_messages(encoder: Encoder) -> LaterMessages:
    """All episodes of a process share one, and so its images."""
    return LaterMessages(encoder)
