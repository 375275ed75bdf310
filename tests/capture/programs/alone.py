"""One rank that initialises twice, marks its own steps, and then meets a full disk."""

import resource

import torch
import torch.distributed as dist

import rankwatch


def initialise():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


@rankwatch.phase("eval")
def evaluate():
    dist.barrier()


initialise()
for _ in range(2):
    with rankwatch.step():
        dist.all_reduce(torch.ones(1))
evaluate()
try:
    dist.group.WORLD.broadcast(torch.ones(1), 5).wait()
except (RuntimeError, ValueError):
    print("refused")
dist.destroy_process_group()

initialise()
resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
total = torch.ones(1)
for _ in range(100):
    dist.all_reduce(total)
print("trained", total.item())
