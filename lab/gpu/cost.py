"""One rank that times a round of calls for each line on its input."""

import json
import sys
import time

import torch
import torch.distributed as dist

CALLS = 400
PAUSE_EVERY, PAUSE_S = 8, 0.004
"""Bursts of calls between stretches of compute, about 2,000 calls a second."""
SETTLE_S = 0.12


def main() -> None:
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    data = torch.empty(256, device="cuda")
    ways = {
        "blocking": lambda: dist.all_reduce(data),
        "awaited": lambda: dist.all_reduce(data, async_op=True).wait(),
    }
    for _ in sys.stdin:
        costs = {}
        for name, call in ways.items():
            thread, process = time.thread_time(), time.process_time()
            for number in range(CALLS):
                call()
                if number % PAUSE_EVERY == 0:
                    time.sleep(PAUSE_S)
            costs[f"{name}, calling thread"] = (time.thread_time() - thread) / CALLS
            torch.cuda.synchronize()
            time.sleep(SETTLE_S)  # The last ends are part of the cost.
            costs[f"{name}, all threads"] = (time.process_time() - process) / CALLS
        print(json.dumps(costs), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
