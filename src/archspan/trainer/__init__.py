"""The loops, and the run folder that they write."""
