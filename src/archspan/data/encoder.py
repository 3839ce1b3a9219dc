"""Text and images to token ids, by the model's own template, tokenizer and processor."""

import copy
import inspect
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy
import torch
import transformers
from PIL import Image
from torch import Tensor

from archspan.chat import Rendered, Renderer
from archspan.chat.grammar import TAG
from archspan.chat.template import Template
from archspan.config.schema import DataConfig
from archspan.data.rows import Row
from archspan.errors import UserError, suggest
from archspan.model_config import load_model_config
from archspan.types import HfConfig, HfProcessor, HfTokenizer

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
REASONING_TAGS = ("<think>", "</think>")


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

    def spoken(self, ids: numpy.ndarray) -> str:
        """Sampled ids as text, without any special tokens but those around reasoning."""
        return self.decode(ids[~self._is_unspoken[ids]], special=True)

    def defused(self, text: str) -> str:
        """The text with a zero-width space inside each special token, which makes it plain text."""
        return defused(text, self.special)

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


def defused(text: str, tokens: Sequence[str]) -> str:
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
