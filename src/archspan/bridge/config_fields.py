"""Refuses a config field that transformers' model has a use for, and that the family never reads."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from archspan.bridge.family import FSDP_ADVICE, Family, FamilyError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# They show in the tensors or in transformers' own RoPE and attention scale, or do not act in training here.
COVERED = re.compile(
    r"vocab_size|tie_word_embeddings|(.*_)?bias|max_position_embeddings|rope_parameters|partial_rotary_factor"
    r"|.*dropout.*|.*_token_id|initializer_range|use_cache|pretraining_tp"
    r"|output_router_logits|router_(aux_loss_coef|jitter_noise)|num_nextn_predict_layers|num_mtp_layers"
)


class _Watched:
    def __init__(self, config: PreTrainedConfig, read: set[str]) -> None:
        self._config, self._read = config, read

    def __getattr__(self, name: str) -> Any:
        self._read.add(name)
        return getattr(self._config, name)


@contextmanager
def reading_every_field(family: Family) -> Iterator[None]:
    config, read = family.config, {*family.fixed, *family.covered}
    family.config = _Watched(config, read)
    try:
        yield
    finally:
        family.config = config
    if not family.reads_config:
        return
    read |= {config.attribute_map.get(name, name) for name in read}
    unread = [
        f"{name}={value!r}"
        for name, value in _own_fields(config).items()
        if name not in read and not COVERED.fullmatch(name) and not _is_neutral(value)
    ]
    if unread:
        name = type(family).__name__
        raise FamilyError(
            f"The model's config sets {', '.join(unread)}, which may change its maths, and which the {name} "
            "family does not read. Read it in the family, or list it in `covered` if `archspan verify` passes "
            f"without it. {FSDP_ADVICE}"
        )


def _own_fields(config: PreTrainedConfig) -> dict[str, Any]:
    """Those that its class declares. transformers ignores any other key of config.json."""
    from transformers import PreTrainedConfig

    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    names = [field.name for field in dataclasses.fields(config) if field.name not in common]
    return {name: vars(config).get(name) for name in names}


def _is_neutral(value: object) -> bool:
    """Off, empty, or a factor of one."""
    return not value or (value == 1 and value is not True)
