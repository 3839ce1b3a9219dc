"""The Megatron engine, and its sharded optimizer."""

from archspan.engine.megatron.engine import MegatronEngine

__all__ = ["MegatronEngine"]
