# Runs grpo.py against the fleet of gpu-fleet.yaml.
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  template:
    spec:
      serviceAccountName: trainer
      restartPolicy: Never
      containers:
        - name: trainer
          # Your own image, with torch, transformers, this package and grpo.py.
          image: registry.example.com/trainer:1
          command: [python, grpo.py, --fleet=policy, --model=Qwen/Qwen2.5-0.5B-Instruct]
          resources:
            limits: {nvidia.com/gpu: 1}
