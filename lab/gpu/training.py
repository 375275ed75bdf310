"""Ways to train. Each is a healthy scenario, and `faults.py` passes some of them a fault."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from lab.gpu.rank import STEPS, WIDTH, Layer, Trainer, kernel, read_loss, tensor


def with_ddp(model):
    return DistributedDataParallel(model, bucket_cap_mb=1)


def with_fsdp1(model):
    policy, device = ModuleWrapPolicy([Layer]), torch.cuda.current_device()
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device)


def with_fsdp2(model):
    for layer in model:
        fully_shard(layer)
    return fully_shard(model)


def loop(rank, step, fault=None):
    for number in range(STEPS):
        if fault and rank.is_due(number):
            fault()
        step()
        read_loss()
    rank.finish()


def ddp(rank, fault=None):
    rank.init(eager=False)
    loop(rank, Trainer(with_ddp).step, fault)


def fsdp2(rank, fault=None):
    rank.init(eager=False)
    loop(rank, Trainer(with_fsdp2).step, fault)


def fsdp1(rank, fault=None):
    rank.init()
    loop(rank, Trainer(with_fsdp1).step, fault)


def no_sync(rank, fault=None):
    """Three of a step's four backward passes make no call."""
    rank.init()
    trainer = Trainer(with_ddp, ms=3)

    def step():
        with trainer.model.no_sync():
            for _ in range(3):
                trainer.backward()
        trainer.step()

    loop(rank, step, fault)


def grad_scaler(rank, fault=None):
    """The gradients overflow in the first two iterations and two later ones, which are skipped."""
    rank.init()
    trainer, scaler = Trainer(with_ddp), torch.amp.GradScaler()
    overflows = (number in (0, 1, 6, 7) for number in range(STEPS))

    def step():
        output = scaler.scale(trainer.model(tensor(WIDTH)))
        output.backward(torch.empty_like(output))
        scaler.unscale_(trainer.optimizer)
        # The simulated GPU computes nothing, so the result of the scaler's check is copied in.
        (found,) = scaler._found_inf_per_device(trainer.optimizer).values()
        found.copy_(torch.tensor(float(next(overflows))))
        scaler.step(trainer.optimizer)
        scaler.update()
        trainer.optimizer.zero_grad()

    loop(rank, step, fault)


def pipeline(rank, fault=None):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank.init()
    layer, batches, width = Layer(5, 256), 2 * rank.world, 256
    example = tensor((1, width)).requires_grad_()
    stage = PipelineStage(layer, rank.number, rank.world, rank.device, example, example)
    schedule = Schedule1F1B(stage, batches, loss_fn=lambda output, target: (output * target).sum())
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)

    def step():
        batch = tensor((batches, width))
        if stage.is_first:
            schedule.step(batch.requires_grad_())
        else:
            schedule.step(target=batch if stage.is_last else None)
        optimizer.step()
        optimizer.zero_grad()

    loop(rank, step, fault)


def experts(rank, fault=None):
    """Expert parallelism: each rank sends and gets another number of tokens in every step."""
    rank.init()
    trainer, numbers, peers = Trainer(with_ddp), iter(range(STEPS)), range(rank.world)

    def step():
        number = next(numbers)
        sent, got = (
            [8 * ((number + a * rank.number + b * peer) % 4) for peer in peers]
            for a, b in ((1, 2), (2, 1))
        )
        dist.all_to_all_single(tensor(rank.world), tensor(rank.world))
        tokens, routed = tensor((sum(sent), 64)), tensor((sum(got), 64))
        dist.all_to_all_single(routed, tokens, got, sent)
        kernel(sum(got) / 8)
        dist.all_to_all_single(tokens, routed, sent, got, async_op=True).wait()
        trainer.step()

    loop(rank, step, fault)


def graphed(rank, fault=None):
    """After one eager iteration, each is the replay of a graph with a call and the optimizer."""
    rank.init()
    weight, graph = torch.nn.Parameter(tensor()), torch.cuda.CUDAGraph()
    weight.grad = tensor()
    optimizer = torch.optim.SGD([weight], 0.1)

    def step():
        kernel(100)
        dist.all_reduce(weight.grad)
        optimizer.step()

    step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    loop(rank, graph.replay, fault)


def graphed_compute(rank, fault=None):
    """The graph holds no call. A fault is a second graph, captured from `fault`."""
    rank.init()
    trainer, graph = Trainer(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel(10)

    def step():
        graph.replay()
        trainer.step()
        dist.all_reduce(tensor())

    def replay_fault():
        faulty = torch.cuda.CUDAGraph()
        with torch.cuda.graph(faulty):
            fault()
        faulty.replay()
        kept.append(faulty)

    kept = []
    loop(rank, step, fault and replay_fault)
