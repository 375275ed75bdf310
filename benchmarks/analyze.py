"""`rankwatch analyze` on the backlog. Its process is timed after the imports."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import orjson
from click.testing import CliRunner

from benchmarks.harness import Bench, Figure, WrongResult, growth, in_new_process, peak_mb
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
    backlog = bench.backlog
    # In turns, so that both sides meet the same load.
    runs = [
        (backlog.floor_s(), *in_new_process(judge, backlog.folder))
        for _ in range(bench.sizes.repeats)
    ]
    floor_s, took_s, long_mb = map(min, zip(*runs, strict=True))
    yield backlog.ratio("`analyze`", took_s, floor_s, 3)
    yield growth("`analyze`", in_new_process(judge, bench.tenth.folder)[1], long_mb)
