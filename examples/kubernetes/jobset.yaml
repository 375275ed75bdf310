# The job takes the JobSet's name, however many Jobs it has.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: llama
spec:
  failurePolicy:
    maxRestarts: 3
  replicatedJobs:
    - name: workers
      template:
        spec:
          completions: 4
          parallelism: 4
          backoffLimit: 0
          template:
            metadata:
              labels:
                rankwatch.io/inject: "true"
            spec:
              restartPolicy: Never
              containers:
                - name: trainer
                  image: registry.example.com/llama:1
                  command: [torchrun]
                  args:
                    - --nnodes=4
                    - --nproc-per-node=8
                    - --node-rank=$(JOB_COMPLETION_INDEX)
                    - --master-addr=llama-workers-0-0.llama
                    - train.py
                  resources:
                    limits:
                      nvidia.com/gpu: 8
                  volumeMounts:
                    - {name: shm, mountPath: /dev/shm}
              volumes:
                # NCCL and data loaders need more than a container's 64 MiB of shared memory.
                - {name: shm, emptyDir: {medium: Memory}}
