"""Engines train a model on packed episodes with a given loss. They know nothing of RL."""
