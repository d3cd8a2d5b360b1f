# Two replicas of one GPU each.
apiVersion: rolloutfleet.dev/v1alpha1
kind: RolloutReplica
metadata:
  name: policy
spec:
  model: Qwen/Qwen2.5-0.5B-Instruct
  replicas: 2
  parallelism:
    tensor: 1
  engine:
    maxModelLen: 4096
  hostCopy:
    modelSize: 1Gi
  # Without a store, weights go through the gateway and only the replicas hold them.
  # weightStore: {uri: s3://my-bucket/run-7, secretName: store-credentials}
