#!/bin/bash
#SBATCH --job-name=llama
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append

# Stops a job that hangs, and has it run again. The script must resume from its own checkpoint.
# From a folder that all nodes share:
#
#     sbatch --gpus-per-node=8 requeue.sbatch train.py --your-flags

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29500}

# The quotes leave SLURM_NODEID to each node.
srun bash -c 'exec rankwatch run --watch --on-hang stop -- torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" \
    --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$@"' bash "$@"
code=$?

# 75: rankwatch stopped a hang, and the job has restarts left. With RequeueExit=75 in slurm.conf,
# Slurm requeues it for that code. Without, the job asks, which its owner may.
if [ "$code" -eq 75 ] && ! scontrol show config | grep -Eq '^RequeueExit +=.*\b75\b'; then
    # The plain id of an array's job may stand for all of its tasks.
    id=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
    scontrol requeue "${id:-$SLURM_JOB_ID}"
fi
exit "$code"
