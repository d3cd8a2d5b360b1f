apiVersion: v2
name: rollout-fleet
description: vLLM fleets whose weights follow a reinforcement-learning trainer
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars and the sleep hook.
kubeVersion: ">=1.30.0-0"
