"""Text and images to token ids, by the model's own template, tokenizer and processor."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import transformers
from PIL import Image
from torch import Tensor

from archspan.config.schema import DataConfig
from archspan.data.rows import Row
from archspan.errors import UserError, suggest

Messages = list[dict[str, Any]]
NOT_FOR_THE_TOWER = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")


class Encoder:
    def __init__(self, folder: Path, config: DataConfig, sees_images: bool = False) -> None:
        self.config = config
        try:
            loader = transformers.AutoProcessor if sees_images else transformers.AutoTokenizer
            self.templater = loader.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers raises many kinds
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"The tokenizer or processor in {folder} did not load: {reason}") from error
        self.processor = self.templater if sees_images else None
        self.tokenizer = self.templater.tokenizer if sees_images else self.templater
        if not self.tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise UserError(f"{folder} has no tokenizer files. Copy them in from the base model.")
        if config.chat_template:
            try:
                self.templater.chat_template = Path(config.chat_template).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeDecodeError) as error:
                raise UserError(f"data.chat_template cannot be read: {error}") from None
        self.templater.chat_template = self.templater.chat_template or self.tokenizer.chat_template
        self._check_processor_options()
        model = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.vocab_size: int = model.get_text_config().vocab_size
        self.stop_ids = _stop_ids(folder, model, self.tokenizer)
        self.special = tuple(
            token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special
        )
        self._image_tokens: dict[tuple[int, int], int] = {}

    def _check_processor_options(self) -> None:
        known = self.processor.image_processor.valid_kwargs.__annotations__ if self.processor else {}
        for name in self.config.processor_kwargs.keys() - known.keys():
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

    def render(self, messages: Messages, add_generation_prompt: bool, **options: Any) -> str:
        if not self.templater.chat_template:
            raise UserError(
                "the model has no chat template to render messages with. "
                "Give prompts as plain strings, or set data.chat_template to a Jinja file."
            )
        if self.processor:  # a processor's template may take only typed parts
            messages = [
                message | {"content": [{"type": "text", "text": message["content"]}]}
                if isinstance(message["content"], str)
                else message
                for message in messages
            ]
        options = self.config.template_kwargs | options
        try:
            return self.templater.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the chat template refuses it: {error}") from None

    def prompt_text(self, row: Row) -> str:
        if row.text is None or not self.is_raw(row):
            return self.render(row.messages, True, **row.template_kwargs)
        # A template writes its own BOS. Raw text gets the tokenizer's, unless it has one already.
        bos = self.tokenizer.bos_token
        adds_bos = bos and self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id]
        return bos + row.text if adds_bos and not row.text.startswith(bos) else row.text

    def defused(self, text: str) -> str:
        """The text with a zero-width space inside each special token, which makes it plain text."""
        for token in self.special:
            text = text.replace(token, f"{token[0]}\u200b{token[1:]}")
        return text

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self.tokenizer(
            list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]
        if (largest := max(map(max, filter(None, encoded)), default=0)) >= self.vocab_size:
            raise UserError(
                f"The tokenizer gives {self.decode([largest], special=True)!r} the id {largest}, but the model has "
                f"only {self.vocab_size} embeddings. Use the model's own tokenizer, or resize its embeddings."
            )
        return encoded

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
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
        return output["input_ids"][0].tolist(), {
            k: v for k, v in output.items() if k not in NOT_FOR_THE_TOWER
        }

    def image_tokens(self, size: tuple[int, int]) -> int:
        """How many tokens an image of this size adds to its one mark."""
        if size not in self._image_tokens:
            assert self.processor is not None
            ids, _ = self.with_images(str(self.processor.image_token), [Image.new("RGB", size)])
            self._image_tokens[size] = len(ids) - 1
        return self._image_tokens[size]

    def check_marks(self, text: str, count: int) -> None:
        mark = str(self.processor.image_token) if self.processor else None
        if mark and (text.count(mark) != count or (mark != "<image>" and not count and "<image>" in text)):
            raise UserError(
                f"it has {count} images for {max(text.count(mark), text.count('<image>'))} image marks."
            )


def _stop_ids(folder: Path, config: Any, tokenizer: Any) -> frozenset[int]:
    """Every id that the model, its generation config or its tokenizer calls an end."""
    holders = [tokenizer, config, config.get_text_config()]
    if (folder / "generation_config.json").exists():
        holders.append(transformers.GenerationConfig.from_pretrained(folder))
    ends = [getattr(holder, "eos_token_id", None) for holder in holders]
    return frozenset(
        one for end in ends if end is not None for one in (end if isinstance(end, list) else [end])
    )
