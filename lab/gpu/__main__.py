"""Runs scenarios under the capture, and leaves each one's traces and log in a folder.

With --real it needs only the standard library and torch. Ranks then share the GPUs that there
are. Judge the traces with `rankwatch analyze OUT/SCENARIO/traces`.
"""

import argparse
import re
import shutil
import sys
import time
from pathlib import Path

from lab.gpu.job import Job, JobError, Machine

NEWEST_TORCH = "2.16.0"


def scenarios() -> list[str]:
    """Read from the sources, because importing them needs torch."""
    paths = (Path(__file__).with_name(f"{name}.py") for name in ("training", "calls", "faults"))
    pattern = re.compile(r"^def ([a-z]\w*)\(rank(?:, fault=None)?\):", re.MULTILINE)
    return [name for path in paths for name in pattern.findall(path.read_text())]


def run(machine: Machine, name: str, options: argparse.Namespace, deadline: float) -> str:
    ranks = 1 if name == "other_gpu" else options.ranks
    with Job(machine, name, ranks, options.out / name, not options.untraced) as job:
        if not job.run(deadline - time.monotonic()):
            outcome = f"ended well: {job.report('rank0')}"
        else:
            time.sleep(max(min(options.hold, deadline - time.monotonic()), 0))
            outcome = "reached its fault"
            if job.traces.exists():
                # The ranks keep the files that they have open, so the copy does not show the kill.
                shutil.copytree(job.traces.rename(job.folder / "killed"), job.traces)
    for path in job.traces.glob("*/rank*.jsonl"):
        if off := re.search(r'"ev":"off".*', path.read_text()):
            raise JobError(f"tracing went off in {path.name}: {off[0]}")
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m lab.gpu", description=__doc__)
    parser.add_argument(
        "names", nargs="+", choices=scenarios(), metavar="SCENARIO", help="%(choices)s"
    )
    parser.add_argument("--out", type=Path, required=True, help="gets a folder for each scenario")
    parser.add_argument("--real", action="store_true", help="use real GPUs and this Python's torch")
    parser.add_argument("--torch", default=NEWEST_TORCH, help="the release for the simulated GPU")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--hold", type=float, default=45, help="seconds to run on after a fault")
    parser.add_argument("--limit", type=float, default=3600, help="seconds for all scenarios")
    parser.add_argument("--untraced", action="store_true", help="run without the capture")
    options = parser.parse_args()
    if taken := [name for name in options.names if (options.out / name).exists()]:
        parser.error(f"{options.out / taken[0]} exists")
    machine = Machine()
    if not options.real:
        from lab.gpu.build import simulated

        machine = simulated(options.torch)
    deadline, failed = time.monotonic() + options.limit, False
    for name in dict.fromkeys(options.names):
        began = time.monotonic()
        try:
            outcome = run(machine, name, options, deadline)
        except JobError as error:
            outcome, failed = str(error), True
        print(f"{name}, {time.monotonic() - began:.0f} s: {outcome}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
