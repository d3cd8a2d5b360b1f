"""The agent's HTTP routes for requests, for the control plane and for monitoring, and their guard."""
