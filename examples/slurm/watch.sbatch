#!/bin/bash
#SBATCH --job-name=llama
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1

# Needs no service: verdicts go to this job's log. From a folder that all nodes share:
#
#     sbatch --gpus-per-node=8 watch.sbatch train.py --your-flags
#
# For alerts, export RANKWATCH_SLACK_WEBHOOK first. They call this job llama-JOBID.

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29500}

# The quotes leave SLURM_NODEID to each node.
srun bash -c 'exec rankwatch run --watch -- torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" \
    --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$@"' bash "$@"
