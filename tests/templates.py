"""The published chat templates that TRL ships, each with a tokenizer that knows its tags."""

import importlib.util
import re
from functools import cache
from pathlib import Path

import tiny
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
SPECIAL = re.compile(
    r"<\|[\w\"]*\|?>|<\w+\|>|<\uff5c[^\uff5c\s]+\uff5c>|\[/?[A-Z_]{4,}\]|</?(?:s|assistant|user)>|<(?:start|end)_of_\w+>"
)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokenizer(name):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens=sorted(set(SPECIAL.findall(source(name)))),
        chat_template=source(name),
    )


def write_model(name, folder):
    """A tiny model that names no stop token but <eos>."""
    vocabulary = tokenizer(name)
    tiny.write(
        "llama",
        folder,
        vocab_size=len(vocabulary),
        eos_token_id=vocabulary.eos_token_id,
        max_position_embeddings=4096,
    )
    vocabulary.save_pretrained(folder)
    return folder


@cache
def encoder(name, root):
    from archspan.config.schema import DataConfig
    from archspan.data.encoder import Encoder

    folder, vocabulary = root / name, tokenizer(name)
    transformers.LlamaConfig(
        vocab_size=len(vocabulary), eos_token_id=vocabulary.eos_token_id
    ).save_pretrained(folder)
    vocabulary.save_pretrained(folder)
    return Encoder(folder, DataConfig(train="unused"))
