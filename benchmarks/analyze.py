"""`rankwatch analyze` on the backlog. Its process is timed after the imports."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import orjson
from click.testing import CliRunner

from benchmarks.harness import (
    Backlog,
    Bench,
    Figure,
    Race,
    WrongResult,
    growth,
    in_new_process,
    peak_mb,
)
from rankwatch.cli import analyze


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


def measure(bench: Bench) -> Iterator[Figure]:
    def race(backlog: Backlog) -> Race:
        return backlog.race(lambda: in_new_process(judge, backlog.folder), bench.sizes.repeats)

    long = race(bench.backlog)
    yield bench.backlog.ratio("`analyze`", long.cpu_s, long.floor_s, 3)
    for shape, backlog in bench.other_shapes.items():
        other = race(backlog)
        yield backlog.ratio(f"`analyze`, {shape}", other.cpu_s, other.floor_s, None)
    yield growth("`analyze`", race(bench.tenth).peak_mb, long.peak_mb)
