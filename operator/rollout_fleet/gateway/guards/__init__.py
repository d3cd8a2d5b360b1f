"""What a request must pass before it reaches a replica: its key, its size and its caller's pace."""
