"""`rankwatch analyze` on the backlog. Its process is timed after the imports."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import orjson
from click.testing import CliRunner

from benchmarks.floor import floor_beside
from benchmarks.harness import (
    Backlog,
    Bench,
    Figure,
    Lap,
    WrongResult,
    growth,
    new_process,
    peak_mb,
)
from rankwatch.cli.commands import analyze


def judge(folder: Path) -> tuple[float, float]:
    """CPU seconds and peak memory. Refuses a time that was bought with a wrong verdict."""
    began = time.process_time()
    result = CliRunner().invoke(analyze.command, [str(folder), "--json"], catch_exceptions=False)
    took_s = time.process_time() - began
    (job,) = orjson.loads(result.stdout_bytes)["jobs"]
    verdicts = {(incident["kind"], *incident["culprits"]) for incident in job["incidents"]}
    if verdicts != {("straggler", 5)} or job["skipped_lines"] or job["lost_records"]:
        raise WrongResult(f"analyze misread the backlog: {verdicts}; {job['summary']}")
    return took_s, peak_mb(os.getpid())


def _pid_once_imported() -> int:
    return os.getpid()


def _run(backlog: Backlog) -> Lap:
    with new_process() as pool:
        with floor_beside(pool.submit(_pid_once_imported).result(), backlog.folder) as floor:
            took_s, used_mb = pool.submit(judge, backlog.folder).result()
        return Lap(took_s, floor.line_s * backlog.lines, used_mb)


def measure(bench: Bench) -> Iterator[Figure]:
    long = bench.laps(_run, bench.backlog)
    yield bench.backlog.ratio("`analyze`, dense", long, 2.2)
    for shape, backlog in bench.other_shapes.items():
        target = 3 if shape == "sparse" else None
        yield backlog.ratio(f"`analyze`, {shape}", bench.laps(_run, backlog), target)
    yield growth("`analyze`", bench.laps(_run, bench.tenth), long)
