# Two replicas, each on two nodes of eight GPUs: tensor parallel within a node, and a pipeline across them.
apiVersion: rolloutfleet.dev/v1alpha1
kind: RolloutReplica
metadata:
  name: multi-node
spec:
  model: meta-llama/Llama-3.1-405B-Instruct
  replicas: 2
  parallelism: {tensor: 8, pipeline: 2, nodes: 2}
  hostCopy: {modelSize: 812G}
  weightStore: {uri: s3://my-bucket/run-7, secretName: store-credentials}
  podTemplate:
    metadata:
      labels:
        scheduling.x-k8s.io/pod-group: multi-node  # for a gang scheduler, with its schedulerName below
    spec:
      schedulerName: default-scheduler
