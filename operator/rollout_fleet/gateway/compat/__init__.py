"""What makes a fleet look like one vLLM server to the clients of TRL, SkyRL and other trainers."""
