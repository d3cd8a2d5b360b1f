"""Readers for checkpoints as Hugging Face's libraries save them: whole models, and PEFT adapters."""
