# Kubeflow Trainer v2. The label is on the runtime, so every TrainJob that uses it is watched.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torch-watched
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              template:
                metadata:
                  labels:
                    rankwatch.io/inject: "true"
                spec:
                  containers:
                    # With no command here, `rankwatch inject` sets PYTHONPATH as a variable, which
                    # a TrainJob's own command leaves in place.
                    - name: node
                      image: registry.example.com/llama:1
                      volumeMounts:
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    # NCCL and data loaders need more than a container's 64 MiB of shared memory.
                    - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: llama
spec:
  runtimeRef:
    name: torch-watched
    kind: TrainingRuntime
  trainer:
    numNodes: 4
    command: [torchrun, train.py]
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 8
