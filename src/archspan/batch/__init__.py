"""Episodes as arrays, and how a batch of them is stored, divided and packed."""
