"""CPU time of `rankwatch analyze`, over that of a bare `orjson.loads` on each of the same lines.

Run from the repository root: `python -m benchmarks.analyze`. Both sides run in this process,
after their imports, so start-up is not counted.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import orjson
from click.testing import CliRunner

from benchmarks.backlog import write_backlog
from rankwatch.cli import analyze

TARGET = 4.0


def parse(folder: Path) -> None:
    loads = orjson.loads
    for path in folder.iterdir():
        with path.open("rb") as file:
            for line in file:
                loads(line)


def judge(folder: Path) -> None:
    """Runs the command, and refuses a time that was bought with a wrong verdict."""
    result = CliRunner().invoke(analyze.command, [str(folder), "--json"], catch_exceptions=False)
    (job,) = orjson.loads(result.stdout_bytes)["jobs"]
    verdicts = {(incident["kind"], *incident["culprits"]) for incident in job["incidents"]}
    if verdicts != {("straggler", 5)} or job["skipped_lines"] or job["lost_records"]:
        raise click.ClickException(f"analyze misread the backlog: {verdicts}; {job['summary']}")


def cpu_seconds(work: Callable[[Path], None], folder: Path) -> float:
    began = time.process_time()
    work(folder)
    return time.process_time() - began


@click.command(help=__doc__)
@click.option("--lines", type=click.IntRange(min=1), default=5_000_000, show_default=True)
@click.option("--repeats", type=click.IntRange(min=1), default=3, show_default=True)
def main(lines: int, repeats: int) -> None:
    with tempfile.TemporaryDirectory(prefix="rankwatch-benchmark-") as name:
        folder = Path(name)
        lines = write_backlog(folder, lines)
        # In turns, so that both sides meet the same load.
        runs = [(cpu_seconds(parse, folder), cpu_seconds(judge, folder)) for _ in range(repeats)]
    baseline_s, analyze_s = map(min, zip(*runs, strict=True))
    print(f"{lines:,} lines, best of {repeats}")
    for label, seconds in (("orjson.loads", baseline_s), ("analyze", analyze_s)):
        print(f"{label:<13}{seconds:7.2f} CPU s {lines / seconds:12,.0f} lines/s")
    ratio = analyze_s / baseline_s
    outcome = "met" if ratio <= TARGET else "missed"
    print(f"{'ratio':<13}{ratio:7.2f}x (target: at most {TARGET:g}x, {outcome})")


if __name__ == "__main__":
    main()
