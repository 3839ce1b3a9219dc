"""RL post-training of Hugging Face models on Megatron-Core."""

from archspan.api import evaluate, sft, train

__all__ = ["evaluate", "sft", "train"]
