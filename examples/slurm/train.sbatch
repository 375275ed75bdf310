#!/bin/bash
#SBATCH --job-name=llama
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8

# Submit from the folder that holds watched.sh. Alerts call this job llama-JOBID.
export RANKWATCH_KAFKA=kafka.example.com:9092
master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun ./watched.sh torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 8 \
    --rdzv-backend c10d --rdzv-endpoint "$master:29500" --rdzv-id "$SLURM_JOB_ID" train.py
