# For a trainer that broadcasts its weights over NCCL: run.direct_transfer()
apiVersion: rolloutfleet.dev/v1alpha1
kind: RolloutReplica
metadata:
  name: direct-transfer
spec:
  model: Qwen/Qwen3-8B
  replicas: 2
  parallelism: {tensor: 2}
  engine:
    weightTransfer: nccl
