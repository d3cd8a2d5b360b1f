"""Learns what a model's loader does with a checkpoint, and checks the live parameters against one.

Nothing here changes a parameter.
"""
