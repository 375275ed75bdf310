"""A gloo job in which rank 1 gets SIGKILL in the first attempt: `dies.py computing|waiting|never`.

The first argument says what its peers are doing at that moment.
"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

peers = sys.argv[1]
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
# torchrun's store keeps the addresses of the first attempt, so each attempt has a prefix.
store, rank, world = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=world)
for step in range(100_000 if peers == "never" else 30):
    if step == 20 and attempt == "0" and peers != "never":
        if rank == 1:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        elif peers == "computing":
            time.sleep(600)
    time.sleep(0.02)
    dist.all_reduce(torch.ones(8))
dist.destroy_process_group()
