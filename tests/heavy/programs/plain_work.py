"""Three ranks work for long between two steps, in functions whose names tell nothing.

Rank 0 computes for a minute, rank 1 writes for a minute, and rank 2 holds the GIL for 20 s.
Rank 3 waits for them.
"""

import re
import signal
import tempfile
import time
from contextlib import suppress

import torch
import torch.distributed as dist


def first():
    matrix, end = torch.randn(600, 600), time.monotonic() + 60
    while time.monotonic() < end:
        matrix @ matrix


def second():
    block, end = bytes(1 << 20), time.monotonic() + 60
    with tempfile.TemporaryFile(buffering=0) as file:
        while time.monotonic() < end:
            file.seek(0)
            file.write(block)
            time.sleep(0.1)


def third():
    # The match would take years. It keeps the GIL, and stops for a signal.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(20)
    with suppress(KeyboardInterrupt):
        re.match("(a+)+b", "a" * 64)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(30):
    time.sleep(0.1)
    model(torch.randn(2, 8)).sum().backward()
    optimizer.step()
    if step == 20 and dist.get_rank() < 3:
        (first, second, third)[dist.get_rank()]()
dist.destroy_process_group()
