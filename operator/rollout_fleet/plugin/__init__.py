"""Runs inside the stock vLLM image, so it imports only what that image has."""
