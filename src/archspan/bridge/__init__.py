"""The one way between Hugging Face and Megatron. A library in its own right: see docs/bridge.md."""

from archspan.batch.episode import Episode, Prompt
from archspan.bridge import families
from archspan.bridge.auto import AutoBridge
from archspan.bridge.family import Family, register
from archspan.bridge.mappings import QKV, Experts, GateUp, Same
from archspan.config.layout import Layout

__all__ = [
    "QKV",
    "AutoBridge",
    "Episode",
    "Experts",
    "Family",
    "GateUp",
    "Layout",
    "Prompt",
    "Same",
    "families",
    "register",
]
