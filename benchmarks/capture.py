"""What the capture adds to a collective, and to a 250 ms step.

Run from the repository root: `python -m benchmarks.capture`. Two jobs of one gloo rank, one with
the capture and one without, take turns, so that both meet the same load. A lone rank has no peer
to wait for, which would hide the cost. A step is 32 collectives, a batch from a DataLoader, DDP's
backward pass and an optimizer call, with a sleep for the compute.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

CALL_TARGET_US, STEP_TARGET = 60.0, 0.01
STEP_S, CALLS_PER_STEP = 0.25, 32
ROUNDS, CALLS_PER_ROUND = 30, 200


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

    def step() -> float:
        start = time.perf_counter()
        loss = model(next(batches)).sum()
        for _ in range(CALLS_PER_STEP - 1):
            dist.all_reduce(tensor)
        time.sleep(STEP_S)
        loss.backward()
        optimizer.step()
        return time.perf_counter() - start

    for _ in sys.stdin:
        times = median(call() for _ in range(CALLS_PER_ROUND)), step()
        print(json.dumps(times), flush=True)


def measure(folder: Path) -> list[list[float]]:
    """Median seconds of a call and of a step, without the capture and with it."""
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
        for _ in range(1 + ROUNDS):
            for job, times in rounds.items():
                job.stdin.write("\n")
                times.append(json.loads(job.stdout.readline()))
    if (folder / "default/rank0.jsonl").read_text().count("all_reduce") < ROUNDS * CALLS_PER_ROUND:
        sys.exit("the capture did not trace the calls")
    return [list(map(median, zip(*times[1:], strict=True))) for times in rounds.values()]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (call, step), (traced_call, traced_step) = measure(Path(folder))
    added_us, share = (traced_call - call) * 1e6, traced_step / step - 1
    print(
        f"all_reduce: {call * 1e6:.1f} us without, {traced_call * 1e6:.1f} us with the capture: "
        f"{traced_call / call:.2f} times, {added_us:+.1f} us (target {CALL_TARGET_US:.0f} us)"
    )
    print(
        f"step: {step * 1e3:.2f} ms without, {traced_step * 1e3:.2f} ms with the capture: "
        f"{share:+.2%} (target {STEP_TARGET:.0%})"
    )
    sys.exit(added_us > CALL_TARGET_US or share > STEP_TARGET)


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else main()
