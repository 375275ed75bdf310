"""The CPU time that the capture adds to a call on a GPU, beside that of another checkout.

Run from the repository root: `python -m benchmarks.capture_gpu --baseline CHECKOUT`. Jobs of one
rank take turns: one without a capture, and one for each checkout. Each figure is the median of the
rounds' differences. On the simulated GPU, CUDA's own functions cost next to nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from lab.gpu.__main__ import NEWEST_TORCH
from lab.gpu.job import ROOT, Machine, environment, install_capture

WARM_UP = 2


def measure(machine: Machine, checkouts: list[Path | None], rounds: int) -> list[list[dict]]:
    """For each checkout, the seconds a call in each round."""
    with ExitStack() as stack:
        jobs, folders = [], []
        for checkout in checkouts:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            capture = checkout and install_capture(folder / "capture", checkout)
            env = environment(machine, folder, capture)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            job = subprocess.Popen([machine.python, "-m", "lab.gpu.cost"], env=env, **pipes)
            jobs.append(stack.enter_context(job))
            folders += [folder] if checkout else []
        results = {job: [] for job in jobs}
        for turn in range(WARM_UP + rounds):
            for job in jobs if turn % 2 else reversed(jobs):
                job.stdin.write(b"\n")
                results[job].append(json.loads(job.stdout.readline()))
        for folder in folders:
            trace = (folder / "traces/job/rank0.jsonl").read_text()
            if '"off"' in trace or trace.count("dur_ns") < 0.99 * trace.count("all_reduce"):
                sys.exit("a capture did not trace the calls")
    return [times[WARM_UP:] for times in results.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="another checkout of rankwatch")
    parser.add_argument("--torch", default=NEWEST_TORCH, help="the release for the simulated GPU")
    parser.add_argument(
        "--real", action="store_true", help="use a real GPU and this Python's torch"
    )
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    machine = Machine()
    if not options.real:
        from lab.gpu.build import simulated

        machine = simulated(options.torch)
    checkouts = [None, ROOT, *filter(None, [options.baseline])]
    plain, *traced = measure(machine, checkouts, options.rounds)
    print(f"{options.rounds} rounds on {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    for name in plain[0]:
        ours, *others = (
            median(b[name] - a[name] for a, b in zip(plain, job, strict=True)) * 1e6
            for job in traced
        )
        line = f"{name}: {median(times[name] for times in plain) * 1e6:.0f} us, {ours:+.0f} us"
        print(line + "".join(f"; baseline {us:+.0f} us, ratio {ours / us:.2f}" for us in others))


if __name__ == "__main__":
    main()
