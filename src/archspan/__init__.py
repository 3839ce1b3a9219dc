"""RL post-training of Hugging Face models on Megatron-Core."""
