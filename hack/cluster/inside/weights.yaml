# Every node has build/cluster/weights at /weights, which makes a host path as good as shared storage.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: weights
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 100Gi}
  hostPath: {path: /weights, type: Directory}
  claimRef: {namespace: default, name: weights}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: weights
  namespace: default
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
  storageClassName: ""
  volumeName: weights
