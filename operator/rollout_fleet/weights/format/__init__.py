"""The format of a published version: its manifest, its tensor files, and its division into blocks."""
