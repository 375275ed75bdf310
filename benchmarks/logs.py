"""`rankwatch analyze` on one long log of a job that dies: `python -m benchmarks.logs --mb 1000`."""

import os
import re
import tempfile
import time
from pathlib import Path

import click
import orjson
from click.testing import CliRunner

from benchmarks.harness import WrongResult, in_new_process, peak_mb
from rankwatch.cli.commands import analyze

_CULPRIT = 5
_RANKS_PER_HOST = 8


def _traceback(rank: int, error: str) -> str:
    frames = [f'  File "/app/model.py", line {line}, in forward\n    x = f(x)' for line in range(6)]
    lines = "\n".join(["Traceback (most recent call last):", *frames, error]).split("\n")
    return "".join(f"{rank:4}: [rank{rank}]: {line}\n" for line in lines)


def write_log(path: Path, megabytes: int, ranks: int) -> None:
    """Every rank starts NCCL and logs each step. One runs out of memory, and the rest lose it."""
    with path.open("w") as log:
        for rank in range(ranks):
            process = f"node-{rank // _RANKS_PER_HOST}:{1000 + rank}:{1000 + rank} [0]"
            log.write(f"{rank:4}: {process} NCCL INFO Bootstrap: Using eth0:10.0.0.1<0>\n")
        step = 0
        while log.tell() < megabytes * 1e6:
            step += 1
            news = f"step {step} | loss {2 + 1 / step:.6f} | lr 3.0e-04 | 41234 tokens/s | 61.2 GiB"
            log.writelines(f"{n:4}: [2026-01-05 10:00:00] [rank{n}] {news}\n" for n in range(ranks))
        log.write(_traceback(_CULPRIT, "torch.OutOfMemoryError: CUDA out of memory."))
        for rank in set(range(ranks)) - {_CULPRIT}:
            log.write(_traceback(rank, "RuntimeError: Connection closed by peer [10.0.0.1]:4242"))
        log.write(f"srun: error: node-0: task {_CULPRIT}: Exited with exit code 1\n")


def floor_s(path: Path) -> float:
    """The CPU time of one compiled regular expression on each line."""
    search, began = re.compile(r"Traceback|Error|NCCL WARN").search, time.process_time()
    with path.open() as log:
        for line in log:
            search(line)
    return time.process_time() - began


def judge(path: Path) -> tuple[float, float]:
    began = time.process_time()
    result = CliRunner().invoke(analyze.command, [str(path), "--json"], catch_exceptions=False)
    took_s = time.process_time() - began
    (job,) = orjson.loads(result.stdout_bytes)["jobs"]
    if [(i["kind"], i["culprits"]) for i in job["incidents"]] != [("crash", [_CULPRIT])]:
        raise WrongResult(f"analyze misread the log: {job['summary']}")
    return took_s, peak_mb(os.getpid())


@click.command(help=__doc__)
@click.option("--mb", default=1000, show_default=True, help="The size of the log.")
@click.option("--ranks", default=4096, show_default=True, type=click.IntRange(_RANKS_PER_HOST))
def main(mb: int, ranks: int) -> None:
    with tempfile.TemporaryDirectory(prefix="rankwatch-benchmark-") as folder:
        path = Path(folder) / "job.log"
        write_log(path, mb, ranks)
        bare_s = floor_s(path)
        took_s, used_mb = in_new_process(judge, path)
    print(f"{took_s / bare_s:.2f} x floor ({took_s:.1f} over {bare_s:.1f} CPU s), {used_mb:.0f} MB")


if __name__ == "__main__":
    main()
