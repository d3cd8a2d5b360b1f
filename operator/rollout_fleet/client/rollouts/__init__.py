"""The rollout stream: it keeps the engines full, and hands a trainer groups that are fresh enough."""
