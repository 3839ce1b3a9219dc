"""AutoBridge: a Hugging Face model into Megatron, and out again.

Megatron takes seconds to import, so only the methods that need it do.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from archspan.bridge.base import Bridge
from archspan.bridge.exchange import together
from archspan.bridge.layout import megatron_settings
from archspan.bridge.megatron_shards import find_shards
from archspan.config.layout import Layout

if TYPE_CHECKING:
    from archspan.megatron.compat import TransformerConfig
    from archspan.megatron.model import PackedModel


class AutoBridge(Bridge):
    """A bridge that can also build the model in Megatron."""

    def megatron_config(
        self, layout: Layout | None = None, dtype: torch.dtype = torch.float32, **settings: Any
    ) -> TransformerConfig:
        """`settings` are passed on to it."""
        from archspan.megatron.spec import transformer_config

        return transformer_config(megatron_settings(self.blueprint, layout or Layout(), dtype, settings))

    def load_model(
        self, layout: Layout | None = None, dtype: torch.dtype = torch.float32, **settings: Any
    ) -> list[PackedModel]:
        """Join the ranks in a layout, build this rank's part of the model, and load its weights."""
        from archspan.megatron import ranks

        ranks.initialize(layout or Layout())
        chunks = self.build_model(dtype, **settings)
        self.load_weights(chunks)
        return chunks

    def build_model(self, dtype: torch.dtype = torch.float32, **settings: Any) -> list[PackedModel]:
        """This rank's part of the model in the layout that is in force, with its weights not yet set."""
        from archspan.megatron import compat, ranks
        from archspan.megatron.model import PackedModel

        layout = ranks.current_layout()
        config = self.megatron_config(layout, dtype, **settings)
        with compat.constructing():
            stages = range(layout.vpp) if layout.vpp > 1 else [None]
            chunks = [PackedModel(self.blueprint, config, stage) for stage in stages]
        self.adopt(chunks, together(partial(find_shards, chunks, self.architecture.weights)))
        return chunks
