# Two replicas of one GPU each. The trainer mounts the same claim at /weights.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: weights
spec:
  accessModes: [ReadWriteMany]
  # storageClassName: a class that many nodes can mount, such as NFS, Filestore, EFS or Azure Files
  resources:
    requests: {storage: 500Gi}
---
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
  weightStore:
    uri: file:///weights
    claimName: weights
