"""A job that hangs, and is hard to end. Without torchrun, it uses `mp.spawn`.

Rank 0 ignores SIGTERM in a session of its own. Each rank has a loader's worker, and leaves an
orphan without variables. Rank 1 stops itself with SIGSTOP in step 20.
"""

import os
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


def main(rank, folder):
    subprocess.run(["sh", "-c", "trap '' TERM; sleep 900 &"], env={}, start_new_session=True)
    if rank == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.getsid(0) != os.getpid():
            os.setsid()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(torch.randn(999, 8), num_workers=1, multiprocessing_context="fork")
    for step, batch in enumerate(loader):
        if rank == 1 and step == 20:
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.03)
        model(batch).mean().backward()
        optimizer.step()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), sys.argv[1])
    else:
        mp.spawn(main, args=(sys.argv[1],), nprocs=2)
