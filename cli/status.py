"""`rankwatch status`: the current state of jobs, from Redis."""

import asyncio
import difflib
import time
from collections.abc import Sequence

import click

from rankwatch.cli import config, output
from rankwatch.errors import RankwatchError
from rankwatch.settings import Settings
from rankwatch.sinks.connection import connect
from rankwatch.sinks.queries import Queries
from rankwatch.status import JobStatus
from rankwatch.units import counted, duration, to_ns

_LISTED_JOBS = 20
_PAGE = 200
_STALE_AFTER_NS = to_ns(60)
_ENDED = ("finished", "stopped", "failed")


@click.command("status")
@click.argument("job", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the jobs as JSON.")
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(min=1),
    help=f"List only the N most urgent jobs.  [default: {_LISTED_JOBS}; all with --json]",
)
@click.option("--redis", metavar="URL", help="The workers' Redis [RANKWATCH_REDIS].")
@click.option("--prefix", metavar="NAME", help="The workers' key prefix [RANKWATCH_PREFIX].")
@output.interruptible()
def command(
    job: str | None, as_json: bool, limit: int | None, redis: str | None, prefix: str | None
) -> None:
    """Show the jobs that the workers know, most urgent first, or JOB in full."""
    settings = config.load(redis=redis, prefix=prefix)
    with output.reader_may_leave():
        asyncio.run(_show(settings, job, as_json, limit))


async def _show(settings: Settings, name: str | None, as_json: bool, limit: int | None) -> None:
    client = connect(settings)
    try:
        queries = Queries(client, settings)
        if name is not None:
            jobs, total = [await _find(queries, name)], 1
        else:
            jobs, total = await _list(queries, limit or (None if as_json else _LISTED_JOBS))
        if as_json:
            output.note_skips(jobs)
            output.print_json(jobs)
        elif name is not None:
            await _print_job(queries, jobs[0])
        else:
            _print_list(jobs, total, settings.prefix)
        _note_stale(jobs)
        await _note_undelivered(queries, name)
    finally:
        await client.aclose()


async def _list(queries: Queries, limit: int | None) -> tuple[list[JobStatus], int]:
    """The most urgent jobs, and how many there are in all."""
    jobs: dict[str, JobStatus] = {}  # A job that changes state between pages may be on two.
    offset = 0
    while True:
        size = _PAGE if limit is None else min(_PAGE, limit - offset)
        page = await queries.jobs(offset=offset, limit=size)
        jobs.update((job.job, job) for job in page.items)
        offset += size
        if offset >= page.total or offset == limit:
            return list(jobs.values()), page.total


async def _find(queries: Queries, name: str) -> JobStatus:
    job = await queries.job(name)
    if job is not None:
        return job
    jobs, _ = await _list(queries, None)
    names = [job.job for job in jobs]
    close = difflib.get_close_matches(name, names) or [n for n in names if name in n][:3]
    remedy = f"did you mean {' or '.join(close)}?" if close else "`rankwatch status` lists them"
    raise RankwatchError(f"no job is named {name}: {remedy}")


async def _print_job(queries: Queries, job: JobStatus) -> None:
    from rankwatch.cli import report, terminal  # --json does without Rich.

    ranks = await queries.notable_ranks(job.job, report.MOST_RANKS)
    report.print_job(terminal.Screen(), job, ranks, job.ranks_seen)


def _print_list(jobs: Sequence[JobStatus], total: int, prefix: str) -> None:
    from rankwatch.cli import report, terminal

    screen = terminal.Screen()
    if jobs:
        report.print_jobs(screen, jobs)
        screen.blank()
        hidden = total - len(jobs)
        more = f"{counted(hidden, 'more job')}: --limit {total} lists all. " if hidden > 0 else ""
        hint = f"{more}`rankwatch status JOB` shows one in full."
    else:
        hint = (
            f"No jobs under the prefix {prefix}. One appears once `rankwatch tail` publishes "
            "its traces and a `rankwatch worker` runs."
        )
    screen.line(terminal.text(hint))


def _note_stale(jobs: Sequence[JobStatus]) -> None:
    """With every worker dead, Redis goes on saying `running`."""
    updates = [job.updated_ns for job in jobs if job.state not in _ENDED and job.updated_ns]
    age_ns = time.time_ns() - max(updates) if updates else 0
    if age_ns > _STALE_AFTER_NS:
        output.note(f"this state is {duration(age_ns)} old: check that a worker is running")


async def _note_undelivered(queries: Queries, name: str | None) -> None:
    """An alert that was given up leaves its channel silent, so this is where people learn of it."""
    errors = [e for e in await queries.delivery_errors() if name is None or e.job in (None, name)]
    for sink in sorted({error.sink for error in errors}):
        lost = [error for error in errors if error.sink == sink]
        age = duration(max(time.time_ns() - lost[0].at_ns, 0))
        output.note(
            f"{counted(len(lost), 'alert')} to {sink} not delivered, the last {age} ago: "
            f"{lost[0].reason}"
        )
