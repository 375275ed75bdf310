# Kubeflow's training operator v1. Label the pods of every replica type.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: llama
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        metadata:
          labels:
            rankwatch.io/inject: "true"
        spec:
          containers:
            - name: pytorch
              image: registry.example.com/llama:1
              command: [torchrun, train.py]
              resources:
                limits:
                  nvidia.com/gpu: 8
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            # NCCL and data loaders need more than a container's 64 MiB of shared memory.
            - {name: shm, emptyDir: {medium: Memory}}
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template: *pod
