# Any accelerator that has a device plugin and a vLLM image.
apiVersion: rolloutfleet.dev/v1alpha1
kind: RolloutReplica
metadata:
  name: other-accelerator
spec:
  model: Qwen/Qwen3-8B
  engine:
    acceleratorResource: amd.com/gpu
    image: vllm/vllm-openai-rocm:v0.33.0
