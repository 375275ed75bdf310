"""Time of `rankwatch status` for a hung 16,384-rank job and for 1,000 jobs, over one 8-rank job's.

Run from the repository root: `python -m benchmarks.status`. Every job is hung, after 20 earlier
hangs, and each hang lists all waiting ranks. Each case is timed as a whole command, and again
inside this process, without the interpreter's start-up and the imports.
"""

import asyncio
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import click
import redis
from click.testing import CliRunner
from msgspec.structs import replace

from lab.hung_job import HANG, report
from rankwatch.cli.commands import status
from rankwatch.incidents import Wait
from rankwatch.settings import Settings
from rankwatch.sinks.redis.connection import connect
from rankwatch.sinks.redis.store import RedisStore
from rankwatch.status import JobReport
from scripts.localservices import Redis

TARGET = 2.0
EARLIER_HANGS = 20
STORES = {"small": (1, 8), "large": (1, 16_384), "screenful": (20, 8), "many": (1000, 8)}
"""Jobs, and ranks in each, by prefix."""


@dataclass(frozen=True)
class Case:
    arguments: tuple[str, ...]
    prefix: str
    baseline: str = "small"


CASES = (
    Case((), "large"),
    Case(("job-0",), "large"),
    Case((), "many"),
    Case(("job-0",), "many"),
    Case((), "many", baseline="screenful"),
    Case(("--json",), "large"),
    Case(("--json",), "many"),
)


def hung(number: int, world: int) -> JobReport:
    name, host, culprit = f"job-{number}", f"node-{number % 100}", world - 1
    # One link for each group of eight, and one that holds them all.
    chain = [Wait(list(range(n, n + 7)), "all_reduce #9", [n + 7]) for n in range(0, world - 8, 8)]
    chain.append(Wait(list(range(culprit)), "all_reduce #137 of group world", [culprit]))
    hang = replace(
        HANG, job=name, culprits=[culprit], hosts=[host], waiting=list(range(culprit)), chain=chain
    )
    earlier = [
        replace(hang, id=f"old-{n}", resolved_ns=hang.detected_ns, outcome="recovered")
        for n in range(EARLIER_HANGS)
    ]
    return report(world, host, job=name, incidents=[*earlier, hang])


async def fill(url: str) -> None:
    for prefix, (jobs, world) in STORES.items():
        settings = Settings(redis=url, prefix=prefix)
        async with connect(settings) as client:
            lease = await RedisStore(client, settings).claim("detect", 0)
            await lease.publish([hung(number, world) for number in range(jobs)])


def whole(arguments: list[str]) -> str:
    command = [sys.executable, "-m", "rankwatch", "status", *arguments]
    return subprocess.check_output(command, text=True)


def inside(arguments: list[str]) -> str:
    return CliRunner().invoke(status.command, arguments, catch_exceptions=False).stdout


def compare(run: Callable[[list[str]], str], case: Case, url: str, repeats: int) -> str:
    times: dict[str, list[float]] = {case.baseline: [], case.prefix: []}
    for _ in range(repeats):
        for prefix in times:  # In turns, so that both sides meet the same load.
            began = time.perf_counter()
            printed = run([*case.arguments, "--redis", url, "--prefix", prefix])
            times[prefix].append(time.perf_counter() - began)
            if "hung" not in printed:
                raise click.ClickException(f"status did not show the hang: {printed[:200]}")
    baseline_s, case_s = map(min, times.values())
    ratio = case_s / baseline_s
    outcome = "met" if ratio <= TARGET else "over"
    return f"{case_s * 1e3:7.1f} /{baseline_s * 1e3:6.1f} ms = {ratio:5.2f}x {outcome:<4}"


def describe(prefix: str) -> str:
    return "{:,} x {:,}".format(*STORES[prefix])


@click.command(help=__doc__)
@click.option("--repeats", type=click.IntRange(min=1), default=5, show_default=True)
def main(repeats: int) -> None:
    with Redis() as server, redis.Redis.from_url(server.url) as client:
        asyncio.run(fill(server.url))
        print(f"best of {repeats}; target: at most {TARGET:g}x")
        print(f"{'':<14}{'jobs x ranks':<25}{'whole command':<35}without start-up")
        for case in CASES:
            label = " ".join(("status", *case.arguments))
            stores = f"{describe(case.prefix)} over {describe(case.baseline)}"
            results = (compare(run, case, server.url, repeats) for run in (whole, inside))
            print(f"{label:<14}{stores:<25}{'  '.join(results)}", flush=True)
        walks = [name for name in client.info("commandstats") if name.endswith(("keys", "scan"))]
    print(f"KEYS or SCAN: {', '.join(walks) or 'none'}")


if __name__ == "__main__":
    main()
