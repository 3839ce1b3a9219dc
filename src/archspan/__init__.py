"""RL post-training of Hugging Face models on Megatron-Core."""

from archspan.api import dpo, evaluate, reward_model, sft, train

__all__ = ["dpo", "evaluate", "reward_model", "sft", "train"]
