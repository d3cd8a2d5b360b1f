"""The checks that refuse a version which does not suit the engine, before any replica pauses for it."""
