"""A GAN under `mp.spawn`, with five critic updates an iteration. Rank 1 raises in iteration 8."""

import sys
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel


def update(optimizer, loss):
    time.sleep(0.02)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    critics = dist.new_group(group_desc="critics")
    generator = DistributedDataParallel(torch.nn.Linear(8, 8))
    critic = DistributedDataParallel(torch.nn.Linear(8, 1), process_group=critics)
    for_generator = torch.optim.Adam(generator.parameters())
    for_critic = torch.optim.Adam(critic.parameters())
    for iteration in range(20):
        if rank == 1 and iteration == 8:
            raise ValueError("the loss is not finite")
        for _ in range(5):
            update(for_critic, critic(torch.randn(4, 8)).mean())
        update(for_generator, -critic.module(generator(torch.randn(4, 8))).mean())


if __name__ == "__main__":
    folder, method = sys.argv[1:]
    mp.start_processes(main, args=(folder,), nprocs=2, start_method=method)
