"""The operator's connections to agents, which carry each agent's spec to it and its status back."""
