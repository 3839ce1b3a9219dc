"""The FSDP engine. It imports nothing of Megatron's."""

from archspan.engine.fsdp.engine import FsdpEngine

__all__ = ["FsdpEngine"]
