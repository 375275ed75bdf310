"""`rankwatch analyze`: replays finished traces through the detectors."""

import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from rankwatch.batches import Batch
from rankwatch.cli import config, output
from rankwatch.incidents import SEVERITIES, Severity
from rankwatch.limits import MAX_WORLD
from rankwatch.producers.replay import Replay
from rankwatch.settings import Settings
from rankwatch.status import JOB_STATES, JobReport, JobStatus
from rankwatch.streams.offline import Offline

_PROGRESS_AFTER_S = 0.5


@click.command("analyze")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=Path)
@click.option("--json", "as_json", is_flag=True, help="Print the jobs as JSON.")
@click.option("--job", metavar="NAME", help="Judge all traces as one job of this name.")
@click.option(
    "--world-size",
    metavar="N",
    type=click.IntRange(1, MAX_WORLD),
    help="Number of ranks, where the traces do not say.",
)
@click.option(
    "--fail-on",
    type=click.Choice(SEVERITIES),
    help="Exit 1 if any incident, open or resolved, is at least this severe.",
)
@output.interruptible()
def command(
    paths: tuple[Path, ...],
    as_json: bool,
    job: str | None,
    world_size: int | None,
    fail_on: Severity | None,
) -> None:
    """Judge finished trace files or folders, plain or gzipped.

    They are replayed in trace time, through the detectors that a live run uses.
    """
    settings = config.load(job=job)
    replay = Replay(paths, job=settings.job, world_size=world_size)
    reports = judge(replay, settings, progress=sys.stderr.isatty())
    jobs = [report.status for report in reports]
    for ignored in replay.ignored:
        output.note(f"ignored {ignored}")
    with output.reader_may_leave():
        if as_json:
            output.note_skips(jobs)
            output.print_json(jobs)
        else:
            _print_reports(reports)
    if fail_on and _reaches(jobs, fail_on):
        sys.exit(1)


def judge(replay: Replay, settings: Settings, progress: bool = False) -> list[JobReport]:
    """A report on each job of `replay`, most urgent first."""
    offline = Offline(lambda job: settings)
    for now_ns, batches in _with_progress(replay) if progress else replay:
        offline.feed(now_ns, batches)
    return sorted(offline.finish(), key=lambda r: (JOB_STATES.index(r.status.state), r.status.job))


def _with_progress(replay: Replay) -> Iterator[tuple[int, list[Batch]]]:
    """The replay, with a progress bar once it has proved to be long."""
    ticks = iter(replay)
    show_at = time.monotonic() + _PROGRESS_AFTER_S
    for tick in ticks:
        yield tick
        if time.monotonic() > show_at:
            break
    else:
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Reading traces", total=replay.total_bytes, completed=replay.read_bytes)
        for tick in ticks:
            yield tick
            bar.update(task, completed=replay.read_bytes)


def _print_reports(reports: Sequence[JobReport]) -> None:
    from rankwatch.cli import report  # Importing Rich takes longer than a small replay.

    report.print_reports(reports)


def _reaches(jobs: Sequence[JobStatus], severity: Severity) -> bool:
    failing = SEVERITIES[SEVERITIES.index(severity) :]
    return any(incident.severity in failing for job in jobs for incident in job.incidents)
