"""`rankwatch silence`: holds a job's alerts back for a while."""

import asyncio
import re
import time
from datetime import UTC, datetime

import click
import msgspec
import orjson

from rankwatch.cli import config, output
from rankwatch.errors import RankwatchError
from rankwatch.settings import Settings
from rankwatch.sinks.connection import connect
from rankwatch.sinks.queries import Queries
from rankwatch.sinks.silences import Silence, Silences
from rankwatch.status import STATUS_VERSION
from rankwatch.text import printable
from rankwatch.units import SECOND, duration

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_PART = re.compile(r"(\d+(?:\.\d+)?)([smhdw])")


@click.command("silence")
@click.argument("job", required=False)
@click.option("--for", "length", metavar="TIME", help="How long, such as 45m, 2h or 1d12h.")
@click.option("--reason", metavar="TEXT", help="Why, for whoever lists the silences.")
@click.option("--lift", is_flag=True, help="End the silence of JOB now.")
@click.option("--list", "listing", is_flag=True, help="List the silences; the default without JOB.")
@click.option("--json", "as_json", is_flag=True, help="Print the active silences as JSON.")
@click.option("--redis", metavar="URL", help="The workers' Redis [RANKWATCH_REDIS].")
@click.option("--prefix", metavar="NAME", help="The workers' key prefix [RANKWATCH_PREFIX].")
@output.interruptible()
def command(
    job: str | None,
    length: str | None,
    reason: str | None,
    lift: bool,
    listing: bool,
    as_json: bool,
    redis: str | None,
    prefix: str | None,
) -> None:
    """Stop the alerts of JOB, a name or a quoted pattern such as 'sweep-*', for a while.

    Detection goes on, and an incident that is still open at the end is announced then.
    """
    if job is None:
        if length is not None or reason is not None or lift:
            raise RankwatchError("name a job, or '*' for every job")
    elif listing:
        raise RankwatchError("--list shows every silence: leave the job out")
    elif lift == (length is not None) or (lift and reason is not None):
        raise RankwatchError("give either --for TIME, such as --for 2h, or --lift alone")
    seconds = None if length is None else _seconds(length)
    settings = config.load(redis=redis, prefix=prefix)
    with output.reader_may_leave():
        asyncio.run(_run(settings, job, seconds, reason or "", as_json))


async def _run(
    settings: Settings, job: str | None, seconds: float | None, reason: str, as_json: bool
) -> None:
    async with connect(settings) as client:
        silences = Silences(client, settings)
        if job is None:
            lines = [_describe(silence) for silence in await silences.active()] or ["No silences."]
        elif seconds is None:
            lines = [await _lift(silences, job)]
        else:
            lines = [f"Silenced {_describe(await silences.add(job, seconds, reason))}"]
            if not set(job) & set("*?[") and not await Queries(client, settings).job(job):
                output.note(f"no job is named {job} yet: `rankwatch status` lists them")
        if as_json:
            active = msgspec.to_builtins(await silences.active())
            click.echo(orjson.dumps({"v": STATUS_VERSION, "silences": active}))
        else:
            click.echo("\n".join(map(printable, lines)))


async def _lift(silences: Silences, job: str) -> str:
    lifted = await silences.lift(job)
    covering = [silence.jobs for silence in await silences.active() if silence.matches(job)]
    if not lifted:
        remedy = f"lift '{covering[0]}'" if covering else "`rankwatch silence` lists them"
        raise RankwatchError(f"no silence has the pattern {job}: {remedy}")
    rest = f" It is still silenced by '{covering[0]}'." if covering else ""
    return f"Lifted the silence of {job}.{rest}"


def _seconds(length: str) -> float:
    text = length.lower().replace(" ", "")
    if not text or _PART.sub("", text):
        raise RankwatchError(f"--for {length} is not a length of time: write 45m, 2h or 1d12h")
    return sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))


def _describe(silence: Silence) -> str:
    until = datetime.fromtimestamp(silence.until_ns // SECOND, UTC)
    left = duration(max(silence.until_ns - time.time_ns(), 0))
    text = f"{silence.jobs} until {until:%Y-%m-%d %H:%M} UTC ({left} left)"
    return f"{text}: {silence.reason}" if silence.reason else text
