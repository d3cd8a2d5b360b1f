"""What one sample takes: its prompt as tokens, its request, its reply, and its continuation."""
