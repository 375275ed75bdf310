"""Scenarios about single calls: their ends, their memory, and what they leave undisturbed."""

import ctypes
import datetime
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

from lab.gpu import training
from lab.gpu.rank import FOREVER_S, Layer, Trainer, kernel, report, runtime, tensor

_LARGE = 32 << 20
"""Elements in 128 MiB."""


def patterns(rank):
    """Every way to make a call."""
    rank.init()
    world, size = dist.group.WORLD, rank.world
    after, before = (rank.number + 1) % size, (rank.number - 1) % size
    one, many = tensor(), tensor(16 * size)
    for async_op in (False, True):
        works = [
            dist.all_reduce(one, async_op=async_op),
            dist.broadcast(one, 0, async_op=async_op),
            dist.reduce(one, 0, async_op=async_op),
            dist.all_gather(list(many.chunk(size)), one, async_op=async_op),
            dist.all_gather_into_tensor(many, one, async_op=async_op),
            dist.reduce_scatter_tensor(one, many, async_op=async_op),
            dist.all_to_all_single(torch.empty_like(many), many, async_op=async_op),
            dist.barrier(async_op=async_op),
        ]
        for work in filter(None, works):
            work.wait()
    dist.all_reduce(one, async_op=True)  # Never awaited.
    ring = [dist.P2POp(dist.isend, one, after), dist.P2POp(dist.irecv, tensor(), before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    with dist._coalescing_manager(device=rank.device):
        dist.broadcast(one, 0)
        dist.broadcast(many, 0)
    functional.wait_tensor(functional.all_reduce(one, "sum", world))
    with torch.cuda.stream(torch.cuda.Stream()):
        dist.all_reduce(one)
    with torch.device("meta"):
        functional.all_reduce(torch.empty(1), "sum", world)
    pair = dist.new_group([0, 1])
    if rank.number < 2:
        dist.all_reduce(one, group=pair)
    rank.finish()


def durations(rank):
    """Rank 1 comes a second late to each call, on its device. The calls differ in size."""
    rank.init()
    world, ops = dist.group.WORLD, torch.ops._c10d_functional
    dist.barrier()

    def overlapped(data):
        work = dist.all_reduce(data, async_op=True)
        kernel(2000)
        work.wait()

    def batch_in_cpp(data):
        if hasattr(ops, "batch_p2p_ops") and rank.number < 2:
            direction = "irecv" if rank.number else "isend"
            ops.wait_tensors(
                ops.batch_p2p_ops([direction], [1 - rank.number], [0], [data], world.group_name)
            )

    ways = [
        dist.all_reduce,
        lambda data: dist.all_reduce(data, async_op=True).wait(),
        overlapped,
        lambda data: dist._broadcast_coalesced(world, [data], 1 << 20, 1),
        batch_in_cpp,
    ]
    for size, way in enumerate(ways, 1):
        if rank.number == 1:
            kernel(1000)
        way(tensor(size))
        dist.barrier()
    rank.finish()


def ddp_start(rank):
    """DDP's constructor broadcasts the weights and waits in C++, while the host runs ahead."""
    rank.init()
    model = torch.nn.Sequential(*[Layer(0, _LARGE // 2) for _ in range(24)])
    for parameter in list(model.parameters())[1:]:
        parameter.requires_grad_(False)
    DistributedDataParallel(model)
    kernel(2000)
    dist._broadcast_coalesced(dist.group.WORLD, list(model.state_dict().values()), 4 * _LARGE, 0)
    for wait in ("wait", "synchronize"):
        kernel(500)
        for _ in range(6):
            getattr(dist.all_reduce(tensor(_LARGE), async_op=True), wait)()
    rank.finish()


def _train_large(rank, wrap):
    """Layers of 128 MiB, so that one held tensor shows. The host never waits for the loss."""
    rank.init()
    trainer = Trainer(wrap, ms=30, width=_LARGE)
    for _ in range(5):
        trainer.step()
    rank.finish()


def large_ddp(rank):
    _train_large(rank, training.with_ddp)


def large_fsdp1(rank):
    _train_large(rank, training.with_fsdp1)


def large_fsdp2(rank):
    _train_large(rank, training.with_fsdp2)


def futures(rank):
    """The program awaits calls by their futures, as DDP's hooks do, while the host runs ahead."""
    rank.init()
    dist.barrier()
    kernel(2000)
    for _ in range(8):
        dist.all_reduce(tensor(_LARGE), async_op=True).get_future().wait()
    rank.finish()


def backend_calls(rank):
    """Large calls that bypass `torch.distributed`'s functions, with a wait for each."""
    rank.init()
    world = dist.group.WORLD
    dist.barrier()
    kernel(2000)
    for _ in range(4):
        world.allreduce([tensor(_LARGE)]).wait()
        functional.wait_tensor(functional.all_reduce(tensor(_LARGE), "sum", world))
        with dist._coalescing_manager(device=rank.device):
            dist.broadcast(tensor(_LARGE), 0)
        with dist._coalescing_manager(async_ops=True) as batch:
            dist.all_reduce(tensor(_LARGE))
        batch.wait()
    rank.finish()


def foreign_graph(rank):
    """Another library captures a graph in CUDA's global mode, while a call is open."""
    rank.init()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        dist.all_reduce(tensor())
    torch.cuda.synchronize()
    time.sleep(1)  # torch's watchdog retires the call.
    stream = ctypes.c_void_p(side.cuda_stream)
    kernel(4000)
    dist.all_reduce(tensor())
    runtime.cudaStreamBeginCapture(stream, 0)
    time.sleep(3)  # Long enough for the capture to ask whether the device is busy.
    rank.finish(error=runtime.cudaStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p())))


def abort(rank):
    """After one good call, rank 0 makes two that nobody joins, and aborts their group."""
    rank.init()
    group = dist.new_group(list(range(rank.world)))
    dist.all_reduce(tensor(), group=group)
    torch.cuda.synchronize()
    if rank.number == 0:
        dist.all_reduce(tensor(), group=group)
        dist.all_reduce(tensor(), group=group, async_op=True)
        group.abort()
        report("fault")
    time.sleep(FOREVER_S)


def watchdog(rank):
    """Rank 0 makes a call that nobody joins, in a group with a timeout of 6 s."""
    rank.init()
    group = dist.new_group(list(range(rank.world)), timeout=datetime.timedelta(seconds=6))
    dist.all_reduce(tensor(), group=group)
    torch.cuda.synchronize()
    if rank.number == 0:
        dist.all_reduce(tensor(), group=group)
        report("fault")
    time.sleep(FOREVER_S)


def blocked_by_a_later_call(rank):
    """Rank 0's first call ends, but its wait lies behind a second call that nobody joins."""
    rank.init()
    group = dist.new_group(list(range(rank.world)))
    dist.barrier(group=group)
    work = dist.all_reduce(tensor(), async_op=True)
    if rank.number == 0:
        dist.broadcast(tensor(), 1, group=group)
        work.wait()
        report("fault")
    time.sleep(FOREVER_S)


def other_gpu(rank):
    """The program selects its GPU after initialising, and not the one that LOCAL_RANK names."""
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    gpus = range(torch.cuda.device_count())
    early = [index for index in gpus if torch._C._cuda_hasPrimaryContext(index)]
    rank.device = torch.device("cuda", gpus[-1])
    torch.cuda.set_device(rank.device)
    dist.all_reduce(tensor(), async_op=True)
    rank.finish(contexts_after_init=early)
