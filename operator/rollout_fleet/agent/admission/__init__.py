"""The two points at which a request may be held: `gate` before the engine, and `output_hold` after it."""
