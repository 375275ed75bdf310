"""A small gloo job that fails in the way that its first argument names. It needs PyTorch.

With a second argument it starts that many ranks itself, through `torch.multiprocessing.spawn`.
"""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

CULPRIT = 1


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        os.kill(os.getpid(), signal.SIGKILL)


def fail(fault):
    if fault in ("one", "all"):
        raise ValueError("the batch holds no labels")
    if fault in ("sigkill", "sigsegv"):
        os.kill(os.getpid(), getattr(signal, fault.upper()))
    if fault == "loader":
        next(iter(torch.utils.data.DataLoader(Samples(), num_workers=1)))
    time.sleep(600)


def train(rank, world, fault):
    dist.init_process_group("gloo", rank=rank, world_size=world, timeout=timedelta(seconds=90))
    patience = timedelta(seconds=6 if fault == "timeout" else 600)
    dist.barrier()
    group = dist.new_group(timeout=patience)
    for step in range(5):
        if step == 3 and (rank == CULPRIT or fault == "all"):
            fail(fault)
        dist.all_reduce(torch.ones(4), group=group)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        world = int(sys.argv[2])
        torch.multiprocessing.spawn(train, (world, sys.argv[1]), world)
    else:
        rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
        train(rank, int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"]), sys.argv[1])
