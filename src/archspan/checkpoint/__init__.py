"""Checkpoint format 1, on torch alone: its tensors, its manifest, and how the ranks write it together."""
