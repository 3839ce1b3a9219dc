"""RL post-training of Hugging Face models on Megatron-Core."""

from archspan.api import dpo, evaluate, plan, replay, rescore, reward_model, sft, train

__all__ = ["dpo", "evaluate", "plan", "replay", "rescore", "reward_model", "sft", "train"]
