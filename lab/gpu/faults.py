"""Scenarios with a fault, on rank 2 unless they say otherwise."""

import ctypes
import datetime
import os
import sys
import time
import types

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from lab.gpu import training
from lab.gpu.rank import (
    CULPRIT,
    FAULT_STEP,
    SIMULATED,
    STEPS,
    Trainer,
    hang_on_gpu,
    hang_on_host,
    read_loss,
    report,
    runtime,
    tensor,
)


def hang_host(rank):
    training.ddp(rank, hang_on_host)


def hang_gpu(rank):
    training.ddp(rank, hang_on_gpu)


def hang_fsdp1(rank):
    training.fsdp1(rank, hang_on_gpu)


def hang_fsdp2(rank):
    training.fsdp2(rank, hang_on_gpu)


def hang_no_sync(rank):
    training.no_sync(rank, hang_on_gpu)


def hang_grad_scaler(rank):
    training.grad_scaler(rank, hang_on_host)


def hang_pipeline(rank):
    training.pipeline(rank, hang_on_gpu)


def hang_experts(rank):
    training.experts(rank, hang_on_gpu)


def hang_graphed(rank):
    training.graphed(rank, hang_on_host)


def hang_graphed_compute(rank):
    training.graphed_compute(rank, hang_on_gpu)


def slow_gpu(rank):
    """Steps are long, so that a busy machine does not matter."""
    rank.init()
    trainer = Trainer(training.with_ddp, ms=40)
    for step in range(36):
        if (step, rank.number) == (16, CULPRIT):
            for layer in trainer.layers:
                layer.ms *= 2
        trainer.step()
        read_loss()
    rank.finish()


def _step_and_reduce(trainer):
    trainer.step()
    dist.all_reduce(tensor())


def gpu_fault(rank):
    """The first CUDA call to meet the fault is the capture's."""
    rank.init()
    trainer, gradients = Trainer(), tensor()
    for step in range(STEPS):
        trainer.step()
        if rank.is_due(step):
            torch.cuda.synchronize()
            time.sleep(2)  # torch's watchdog retires the earlier calls, or it would be first.
            report("fault")
            if SIMULATED:
                runtime.simFault()
            else:
                gradients[torch.tensor([99], device="cuda")]  # An assertion fails on the device.
                time.sleep(0.5)
        dist.all_reduce(gradients)
        read_loss()


def blocked_queries(rank):
    """On the simulated GPU, every query of the waiting ranks blocks."""
    rank.init()
    trainer = Trainer(training.with_ddp)
    for step in range(STEPS):
        if rank.is_due(step):
            hang_on_host()
        trainer.step()
        if step == FAULT_STEP and SIMULATED:
            time.sleep(3)
            runtime.simBlockQueries()
        read_loss()


def shrink(rank):
    """Rank 0 is shrunk away. The others make a new group, in which the culprit then hangs."""
    rank.init()
    trainer, group = Trainer(), None
    for step in range(STEPS):
        if step == FAULT_STEP - 3:
            if rank.number == 0:
                time.sleep(1)
                os._exit(0)
            dist.shrink_group([0])
            dist.all_reduce(tensor())
            group = dist.new_group()
        if rank.is_due(step):
            hang_on_gpu()
        trainer.step()
        dist.all_reduce(tensor(), group=group)
        read_loss()


def weight_update(rank):
    """The last process is an inference engine outside the job, and is late for one update.

    It shares a group with trainer 0, built by hand as reinforcement-learning trainers build it.
    """
    is_engine = rank.number == rank.world - 1
    if is_engine:
        os.environ["RANKWATCH_JOB"] = "engine"
        os.environ["RANKWATCH_TRACE_DIR"] = os.path.abspath("engine")
        rank.init(eager=False, store="engine-store", rank=0, world_size=1)
    else:
        rank.init(eager=False, world_size=rank.world - 1)
    if is_engine or rank.number == 0:
        store, timeout = dist.FileStore("weight-store", 2), datetime.timedelta(minutes=10)
        dist.group.WORLD.bound_device_id = None  # Or torch 2.16 would split the default group.
        group, _ = c10d._new_process_group_helper(
            2,
            int(is_engine),
            [],
            dist.Backend("nccl"),
            store,
            group_name="weights",
            timeout=timeout,
        )
        c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    trainer = Trainer()
    for step in range(STEPS):
        if not is_engine:
            _step_and_reduce(trainer)
        elif step == FAULT_STEP:
            hang_on_host()
        if is_engine or rank.number == 0:
            dist.broadcast(tensor(), group=group, group_src=0)
        read_loss()


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def untraced_library(rank):
    """Ranks 1 and 2 share a communicator that c10d does not know, and rank 2 skips one call."""
    sys.modules["deep_ep"] = types.ModuleType("deep_ep")
    rank.init()
    identifier, comm, data = _UniqueId(), ctypes.c_void_p(), tensor()
    store = dist.FileStore("pair-store")
    if rank.number == 1:
        runtime.ncclGetUniqueId(ctypes.byref(identifier))
        store.set("id", bytes(identifier))
    if rank.number in (1, 2):
        identifier = _UniqueId.from_buffer_copy(store.get("id"))
        runtime.ncclCommInitRank(ctypes.byref(comm), 2, identifier, rank.number - 1)
    trainer, address = Trainer(), ctypes.c_void_p(data.data_ptr())
    for step in range(STEPS):
        if rank.is_due(step):
            report("fault")
        elif comm:
            runtime.ncclAllReduce(address, address, ctypes.c_size_t(1), 0, 0, comm, None)
        _step_and_reduce(trainer)
        read_loss()
