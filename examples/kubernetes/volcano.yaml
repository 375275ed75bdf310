# Volcano's pytorch plugin sets RANK and WORLD_SIZE, which count pods, and the master's address.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: llama
spec:
  schedulerName: volcano
  minAvailable: 4
  plugins:
    pytorch: [--master=master, --worker=worker, --port=23456]
  tasks:
    - name: master
      replicas: 1
      policies:
        - event: TaskCompleted
          action: CompleteJob
      template: &pod
        metadata:
          labels:
            rankwatch.io/inject: "true"
        spec:
          restartPolicy: OnFailure
          containers:
            - name: trainer
              image: registry.example.com/llama:1
              command: [torchrun]
              args:
                - --nnodes=$(WORLD_SIZE)
                - --nproc-per-node=8
                - --node-rank=$(RANK)
                - --master-addr=$(MASTER_ADDR)
                - --master-port=$(MASTER_PORT)
                - train.py
              resources:
                limits:
                  nvidia.com/gpu: 8
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            # NCCL and data loaders need more than a container's 64 MiB of shared memory.
            - {name: shm, emptyDir: {medium: Memory}}
    - name: worker
      replicas: 3
      template: *pod
