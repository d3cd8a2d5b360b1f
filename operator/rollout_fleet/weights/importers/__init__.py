"""Readers for the formats of other projects: Hugging Face checkpoints, PEFT adapters, SkyRL deltas."""
