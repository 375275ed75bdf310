# Two pods of eight GPUs. The label is all that rankwatch needs: see docs/sidecar.md.
apiVersion: v1
kind: Service
metadata:
  name: llama
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: llama
---
apiVersion: batch/v1
kind: Job
metadata:
  name: llama
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels:
        rankwatch.io/inject: "true"
    spec:
      subdomain: llama  # With the Service, this makes pod 0 reachable as llama-0.llama.
      restartPolicy: Never
      containers:
        - name: trainer
          image: registry.example.com/llama:1
          command: [torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=llama-0.llama
            - train.py
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # NCCL and data loaders need more than a container's 64 MiB of shared memory.
        - {name: shm, emptyDir: {medium: Memory}}
