"""Checkpoints on disk: reading them, checking them, and the format of a published version."""
