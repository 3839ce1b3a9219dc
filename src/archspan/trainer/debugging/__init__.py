"""Debugging without sampling again: kept steps and their replay, and saved episodes under another reward."""
