"""A small data-parallel job that knows nothing of rankwatch, with flags that inject a fault.

    rankwatch run -- torchrun --nproc-per-node 4 examples/train_ddp.py --stuck-rank 2
    rankwatch watch rankwatch-traces

It runs on CPUs, and sleeps in place of a real model's compute.
"""

import argparse
import hashlib
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def parse_flags():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--step-s", type=float, default=0.1, help="compute in each step")
    parser.add_argument("--fsdp", action="store_true", help="shard the model with FSDP2")
    parser.add_argument("--slow-rank", type=int, help="this rank computes three times as long")
    parser.add_argument("--slow-from", type=int, default=20, metavar="STEP")
    parser.add_argument("--stuck-rank", type=int, help="this rank never gets its batch")
    parser.add_argument("--stuck-at", type=int, default=50, metavar="STEP")
    return parser.parse_args()


def load_batch(flags, step):
    if dist.get_rank() == flags.stuck_rank and step == flags.stuck_at:
        time.sleep(3600)
    inputs = torch.randn(16, 32)
    return inputs, inputs.sum(dim=1, keepdim=True)


def main():
    flags = parse_flags()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
    if flags.fsdp:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(rank)

    for step in range(flags.steps):
        inputs, targets = load_batch(flags, step)
        loss = nn.functional.mse_loss(model(inputs), targets)
        slow = rank == flags.slow_rank and step >= flags.slow_from
        time.sleep(flags.step_s * (3 if slow else 1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    weights = [(p.full_tensor() if flags.fsdp else p).tolist() for p in model.parameters()]
    if rank == 0:
        print("weights", hashlib.sha256(repr(weights).encode()).hexdigest()[:16])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
