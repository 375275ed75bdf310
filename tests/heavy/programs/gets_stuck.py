"""Rank 1 is slow in every step, and hangs once the file FOLDER/hang exists."""

import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist


def read_batch(folder):
    if (folder / "hang").exists():
        (folder / "hung").touch()
        threading.Event().wait()  # The culprit's line.
    time.sleep(0.3)


def main(folder):
    dist.init_process_group("gloo")
    # A loader's worker has its rank's variables, and is no rank.
    batches = iter(torch.utils.data.DataLoader(range(10), num_workers=1))
    while batches:
        if dist.get_rank() == 1:
            read_batch(folder)
        dist.all_reduce(torch.ones(1))
        (folder / "running").touch()


main(Path(sys.argv[1]))
