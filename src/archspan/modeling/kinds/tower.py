"""A vision tower, as far as its config shows it: transformers' own layers, which are not fused."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from archspan.modeling.kinds.layer import Kernels
from archspan.modeling.vision import Vision

WINDOW_PATCHES = 64


@dataclass(frozen=True, kw_only=True)
class Tower:
    """Every rank of the first pipeline stage encodes whole images. Sizes are for each of an image's tokens."""

    layers: int
    width: int
    inner: int
    is_gated: bool  # its MLP; such towers also have RMSNorms, which transformers does not fuse
    patches: int  # for each token
    windowed_layers: int = 0  # whose attention is too local to count

    @classmethod
    @lru_cache(maxsize=8)
    def of(cls, vision: Vision | None) -> Self | None:
        """None also for a tower that is no plain transformer."""
        if vision is None:
            return None
        config = vision.skeleton.config.vision_config
        layers = getattr(config, "depth", None) or getattr(config, "num_hidden_layers", None)
        width = getattr(config, "hidden_size", None)
        if not (isinstance(layers, int) and isinstance(width, int)):
            return None
        full_layers = getattr(config, "fullatt_block_indexes", None) or range(layers)
        return cls(
            layers=layers,
            width=width,
            inner=getattr(config, "intermediate_size", None) or 4 * width,
            is_gated=any(
                name.endswith("gate_proj")
                for part, module in vision.skeleton.named_children()
                if part != vision.language_model
                for name, _ in module.named_modules()
            ),
            patches=vision.patches_per_token,
            windowed_layers=layers - len(full_layers),
        )

    @property
    def input_of_layer(self) -> float:
        return self.patches * self.width

    @property
    def saved_by_layer(self) -> float:
        if self.is_gated:
            return self.patches * (16 * self.width + 4 * self.inner)
        return self.patches * (10 * self.width + 2 * self.inner)

    @property
    def kernels_of_layer(self) -> Kernels:
        """Most is RoPE, which is a dozen operators in float32."""
        forward, backward, launches = 65 * self.width + 2 * self.inner, 105 * self.width + 4 * self.inner, 35
        if self.is_gated:
            forward += 32 * self.width + 3 * self.inner
            backward += 80 * self.width + 6 * self.inner
            launches += 25
        return Kernels(self.patches * forward, self.patches * backward, launches)

    def windows(self, image_tokens: float) -> float:
        """Of all layers, in one image. transformers calls attention for each."""
        return self.windowed_layers * self.patches * image_tokens / WINDOW_PATCHES

    def attention_flops(self, image_tokens: float) -> float:
        """Of all layers, for one image."""
        return (self.layers - self.windowed_layers) * 4 * self.width * (self.patches * image_tokens) ** 2
