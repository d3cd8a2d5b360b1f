"""The `rollout-fleet` command."""
