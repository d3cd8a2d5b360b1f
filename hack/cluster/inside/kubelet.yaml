apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  x509:
    clientCAFile: /state/control-plane/ca.crt
clusterDomain: cluster.local
clusterDNS: [10.200.0.1]
resolvConf: ""

# The node takes the host as it finds it.
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
protectKernelDefaults: true

# A full disk on the host must not evict pods, nor collect images that no registry could give back.
evictionHard:
  memory.available: 0%
  nodefs.available: 0%
  nodefs.inodesFree: 0%
  imagefs.available: 0%
imageGCHighThresholdPercent: 100
