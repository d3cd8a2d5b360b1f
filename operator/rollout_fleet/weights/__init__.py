"""Versions of a model as files: storing them, reading them back, and checking them.

A trainer stores a version with `store.writer.store_version`. A reader opens it, or any checkpoint that a user
saved, with `checkpoint.open_checkpoint`. Everything here blocks, and nothing here imports torch.
"""
