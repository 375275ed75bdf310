"""What the capture adds to a collective, and to a 250 ms step.

Run from the repository root: `python -m benchmarks.capture`. Two jobs of one gloo rank, one with
the capture and one without, take turns in alternating order, and each figure is the median of the
rounds' differences, so that load cancels out. A lone rank has no peer to wait for, which would hide
the cost. A step is 32 collectives, a batch from a DataLoader, DDP's backward pass and an optimizer
call, with a sleep for the compute. The sleep counts as 250 ms, however late the scheduler ends it.
CPU time is that of all the job's threads; load disturbs it less than wall time.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import mean, median, quantiles

CALL_TARGET_US, STEP_TARGET = 60.0, 0.01
STEP_S, CALLS_PER_STEP = 0.25, 32
WARM_UP, ROUNDS, CALLS_PER_ROUND = 2, 40, 200


def serve() -> None:
    """In the job's Python: times one round of calls and one step for each line on stdin."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = iter(torch.utils.data.DataLoader(torch.ones(4 * ROUNDS, 8)))
    tensor = torch.ones(256)

    def call() -> float:
        start = time.perf_counter()
        dist.all_reduce(tensor)
        return time.perf_counter() - start

    def step() -> dict[str, float]:
        ours, cpu, start = capture_threads_cpu(), time.process_time(), time.perf_counter()
        loss = model(next(batches)).sum()
        for _ in range(CALLS_PER_STEP - 1):
            dist.all_reduce(tensor)
        asleep = time.perf_counter()
        time.sleep(STEP_S)
        late = time.perf_counter() - asleep - STEP_S
        loss.backward()
        optimizer.step()
        return {
            "step": time.perf_counter() - start - late,
            "step CPU": time.process_time() - cpu,
            "threads": capture_threads_cpu() - ours,
        }

    for _ in sys.stdin:
        cpu = time.process_time()
        times = {"all_reduce": median(call() for _ in range(CALLS_PER_ROUND))}
        times["all_reduce CPU"] = (time.process_time() - cpu) / CALLS_PER_ROUND
        print(json.dumps(times | step()), flush=True)


def capture_threads_cpu() -> float:
    ours = (thread for thread in threading.enumerate() if thread.name.startswith("rankwatch"))
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in ours)


def measure(folder: Path) -> list[list[dict[str, float]]]:
    """The seconds of each round, without the capture and with it."""
    from rankwatch.producers.capture import install
    from scripts import fetch

    install(folder / "capture")
    plain = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": ""}
    traced = {**plain, "PYTHONPATH": str(folder / "capture"), "RANKWATCH_TRACE_DIR": str(folder)}
    command = [fetch.torch_python(), "-P", __file__, "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with (
        subprocess.Popen(command, env=plain, **pipes) as without,
        subprocess.Popen(command, env=traced, **pipes) as captured,
    ):
        rounds = {without: [], captured: []}
        for turn in range(WARM_UP + ROUNDS):
            for job in (without, captured) if turn % 2 else (captured, without):
                job.stdin.write("\n")
                rounds[job].append(json.loads(job.stdout.readline()))
    if (folder / "default/rank0.jsonl").read_text().count("all_reduce") < ROUNDS * CALLS_PER_ROUND:
        sys.exit("the capture did not trace the calls")
    return [times[WARM_UP:] for times in rounds.values()]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain, traced = measure(Path(folder))
    print(f"{ROUNDS} paired rounds on {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    added = {}
    for name in ("all_reduce", "all_reduce CPU", "step", "step CPU"):
        without, captured = ([times[name] * 1e6 for times in job] for job in (plain, traced))
        low, added[name], high = quantiles(b - a for a, b in zip(without, captured, strict=True))
        print(
            f"{name}: {median(without):.0f} us without, {median(captured):.0f} us with, "
            f"{added[name]:+.0f} us (quartiles {low:+.0f} to {high:+.0f})"
        )
    threads_us = mean(times["threads"] for times in traced) * 1e6
    print(f"the capture's own threads: {threads_us:.0f} us of CPU a step")
    wall, cpu = (added[name] / 1e6 / STEP_S for name in ("step", "step CPU"))
    print(f"a collective: {added['all_reduce']:+.0f} us (target {CALL_TARGET_US:.0f} us)")
    print(f"a step: {wall:+.2%} wall, {cpu:+.2%} CPU (target {STEP_TARGET:.0%})")
    sys.exit(added["all_reduce"] > CALL_TARGET_US or wall > STEP_TARGET)


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else main()
