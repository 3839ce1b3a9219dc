"""Sampling: the built-in sampler, serving engines, and the loops that turn prompts into episodes."""
