"""Every way of communicating that the capture must see, then healthy training.

`patterns.py FOLDER` runs all of it; without a folder it only trains. It uses the capture's marks
to label its parts, and runs without them too.
"""

import contextlib
import hashlib
import multiprocessing
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

part = getattr(sys.modules.get("rankwatch_capture"), "phase", contextlib.nullcontext)


def collectives(rank):
    one, four = torch.ones(2), torch.ones(8)
    all_reduce(one)
    dist.broadcast(one, 0, async_op=True).wait()
    dist.reduce(one, 1)
    dist.all_gather(list(four.chunk(4)), one)
    dist.all_gather_into_tensor(four, one)
    dist.reduce_scatter(one, list(four.chunk(4)))
    dist.reduce_scatter_tensor(one, four)
    dist.all_to_all_single(torch.empty(8), four)
    dist.gather(one, list(four.chunk(4)) if rank == 0 else None, 0)
    dist.scatter(one, list(four.chunk(4)) if rank == 0 else None, 0)
    dist.barrier()
    dist.monitored_barrier()
    all_reduce(torch.ones(rank + 1).to_sparse().sparse_resize_((8,), 1, 0))


def peers(rank):
    halves = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    group, other = halves[rank % 2], (rank + 2) % 4
    all_reduce(torch.ones(1), group=group)
    batch = [
        dist.P2POp(dist.isend, torch.ones(3), other, group),
        dist.P2POp(dist.irecv, torch.ones(3), other, group),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    if rank == 0:
        dist.recv(torch.ones(1))
    elif rank == 3:
        dist.send(torch.ones(1), 0)


def compiled(rank):
    world = dist.group.WORLD

    @torch.compile(backend="aot_eager", fullgraph=True)
    def whole(x):
        return functional.all_reduce(x * 2, "sum", world) + 1

    @torch.compile(backend="eager")
    def broken(x):
        x = x + 1
        dist.barrier()
        return x * 2

    assert whole(torch.ones(2)).tolist() == [9, 9]
    assert broken(torch.ones(2)).tolist() == [4, 4]
    assert functional.reduce_scatter_tensor(torch.ones(4), "sum", 0, world).tolist() == [4]


def checkpoint_worker():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.barrier()


def helpers(rank, folder):
    assert len(list(DataLoader(range(4), batch_size=2, num_workers=1))) == 2
    torch.save(torch.ones(1), f"{folder}/model{rank}.pt")
    dcp.save({"weights": torch.ones(1)}, checkpoint_id=f"{folder}/dcp")
    if rank == 0:
        worker = multiprocessing.get_context("spawn").Process(target=checkpoint_worker)
        worker.start()
        worker.join()
        assert worker.exitcode == 0
    dist.barrier()


def train(rank, wrap):
    """Eight iterations, each with two optimizers, of which the first is called twice."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)))
    parameters = list(model.parameters())
    torch.manual_seed(rank)
    first, second = torch.optim.AdamW(parameters[:2]), torch.optim.SGD(parameters[2:], lr=0.1)
    for _ in range(8):
        model.zero_grad()
        loss = model(torch.randn(4, 8)).square().mean()
        time.sleep(0.1)
        loss.backward()
        for optimizer in (first, first, second):
            optimizer.step()
    return [getattr(p, "full_tensor", p.detach)().tolist() for p in parameters]


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    if len(sys.argv) > 1:
        for function in (collectives, peers, compiled):
            with part(function.__name__):
                function(rank)
        with part("helpers"):
            helpers(rank, sys.argv[1])
    mesh = init_device_mesh("cpu", (4,))
    with part("ddp"):
        weights = train(rank, nn.parallel.DistributedDataParallel)
    with part("fsdp"):
        weights += train(rank, lambda model: fully_shard(model, mesh=mesh))
    if rank == 0:
        print("weights", hashlib.sha256(repr(weights).encode()).hexdigest())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
