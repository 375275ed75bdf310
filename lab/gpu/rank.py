"""What the scenarios are made of. Each runs on the simulated GPU and on real ones."""

import ctypes
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

SIMULATED = "SIM_DIR" in os.environ
CULPRIT, FAULT_STEP, STEPS = 2, 10, 14
WIDTH = 1 << 18
FOREVER_S = 590
"""Just short of torch's watchdog."""
_CYCLES_PER_MS = 1e6 if SIMULATED else 1.7e6

runtime = ctypes.CDLL(torch._C.__file__)
"""CUDA's and NCCL's own functions, and the simulation's `simFault` and `simBlockQueries`."""


def report(name, value=True):
    """Tells whoever started the job."""
    draft = Path(f"{name}.{os.getpid()}")
    draft.write_text(json.dumps(value))
    draft.rename(f"{name}.json")


def kernel(ms):
    """Enqueues a kernel that takes about this long."""
    torch.cuda._sleep(int(ms * _CYCLES_PER_MS))


def tensor(size=16):
    return torch.empty(size, device="cuda")


def read_loss():
    """Makes the host wait for the stream, as logging the loss does."""
    tensor(1).item()


def hang_on_host():
    report("fault")
    time.sleep(FOREVER_S)


def hang_on_gpu():
    report("fault")
    kernel(FOREVER_S * 1000)


class Rank:
    def __init__(self, number, world):
        self.number, self.world = number, world
        gpus = torch.cuda.device_count()
        self.device = torch.device("cuda", number % gpus)
        os.environ["LOCAL_RANK"] = str(self.device.index)
        if world > gpus:
            # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
            os.environ.update(NCCL_HOSTID=f"rank-{number}", NCCL_IB_DISABLE="1", NCCL_NET="Socket")

    def init(self, eager=True, store="store", **options):
        torch.cuda.set_device(self.device)
        options = {"rank": self.number, "world_size": self.world, **options}
        if eager:
            options["device_id"] = self.device
        dist.init_process_group("nccl", f"file://{Path.cwd() / store}", **options)

    def is_due(self, step):
        """Whether it is time for this rank's fault."""
        return (self.number, step) == (min(CULPRIT, self.world - 1), FAULT_STEP)

    def finish(self, **results):
        torch.cuda.synchronize()
        results["peak_mib"] = torch.cuda.max_memory_allocated() >> 20
        results["gpu_uuid"] = f"GPU-{torch.cuda.get_device_properties(self.device).uuid}"
        dist.destroy_process_group()
        gpus = range(torch.cuda.device_count())
        others = [n for n in gpus if n != self.device.index and torch._C._cuda_hasPrimaryContext(n)]
        report(f"rank{self.number}", {**results, "contexts_on_other_gpus": others})


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(context, activations, ms):
        context.ms = ms
        kernel(ms)
        return activations.clone()

    @staticmethod
    def backward(context, gradient):
        kernel(2 * context.ms)
        return gradient, None


class Layer(torch.nn.Module):
    def __init__(self, ms=10, size=WIDTH):
        super().__init__()
        self.weight = torch.nn.Parameter(tensor(size))
        self.ms = ms

    def forward(self, activations):
        return _Compute.apply(activations * self.weight, self.ms)


class Trainer:
    def __init__(self, wrap=lambda model: model, ms=10, width=WIDTH):
        self.layers, self.width = [Layer(ms, width) for _ in range(3)], width
        self.model = wrap(torch.nn.Sequential(*self.layers))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

    def backward(self):
        output = self.model(tensor(self.width))
        output.backward(torch.empty_like(output))

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self):
        self.backward()
        self.update()
