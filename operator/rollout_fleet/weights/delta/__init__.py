"""Deltas between versions: the codec for one block, and making and applying them for a whole model."""
