"""A job that saves every 10 steps, and resumes. Rank 1 gets stuck in step 25 of the first run."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

CHECKPOINT = Path("checkpoint.pt")


class Net(torch.nn.Linear):
    def forward(self, inputs):
        if dist.get_rank() == 1 and step == 25 and not first:
            if kernel_log := os.environ.get("XID_TO"):
                with open(kernel_log, "a") as log:
                    log.write("NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n")
            time.sleep(900)
        time.sleep(0.03)
        return super().forward(inputs)


dist.init_process_group("gloo")
model = DistributedDataParallel(Net(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
first = 0
if CHECKPOINT.exists():
    first, weights = torch.load(CHECKPOINT)
    model.load_state_dict(weights)
print(
    f"rank {dist.get_rank()} starts at step {first} on {os.uname().nodename}\n", end="", flush=True
)
for step in range(first, 40):
    if dist.get_rank() == 0 and step > first and step % 10 == 0:
        torch.save((step, model.state_dict()), CHECKPOINT)
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    print(f"trained to step {step}", flush=True)
dist.destroy_process_group()
