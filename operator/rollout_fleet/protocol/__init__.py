"""Messages between the parts. Unknown fields are ignored, so that parts one release apart work together."""
