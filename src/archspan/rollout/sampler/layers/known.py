"""Which of transformers' decoder layers the sampler has a form of."""

from collections.abc import Callable

from archspan.rollout.sampler.cache import LayerState
from archspan.rollout.sampler.projection import Builder
from archspan.types import HfModule

# Changes a decoder in place, since transformers' loop may read its layers' attributes.
Replace = Callable[[Builder, HfModule, Callable[[], LayerState]], None]
KNOWN_LAYERS: dict[str, Replace] = {}


def replaces[R: Replace](*layer_classes: str) -> Callable[[R], R]:
    def add(replace: R) -> R:
        KNOWN_LAYERS.update(dict.fromkeys(layer_classes, replace))
        return replace

    return add
