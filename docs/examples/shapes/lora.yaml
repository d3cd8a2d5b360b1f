# Each version is an adapter for spec.model: run.publish(model, version=step, adapter=True)
apiVersion: rolloutfleet.dev/v1alpha1
kind: RolloutReplica
metadata:
  name: lora
spec:
  model: Qwen/Qwen3-8B
  replicas: 2
  engine:
    lora: {maxRank: 32}
