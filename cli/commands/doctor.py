"""`rankwatch doctor`: checks an installation, and says what to fix."""

import asyncio
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from rankwatch.cli import config, output
from rankwatch.cli.checks import actions, kafka, redis, signing, sinks, traces
from rankwatch.cli.checks.finding import Finding, failure
from rankwatch.errors import SettingsError
from rankwatch.producers.kafka.rights import Role
from rankwatch.settings import Settings
from rankwatch.text import printable
from rankwatch.units import counted

_COLOURS = {"ok": "green", "skipped": None, "warning": "yellow", "failed": "red"}


@click.command("doctor")
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=Path)
@click.option("--send-test", is_flag=True, help="Send a test alert to every sink.")
@click.option(
    "--role",
    type=click.Choice(["producer", "worker"]),
    help="Whose rights in Kafka to test.  [default: worker if RANKWATCH_REDIS is set]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@output.interruptible()
def command(paths: tuple[Path, ...], send_test: bool, role: Role | None, as_json: bool) -> None:
    """Check the settings, Kafka, Redis, the alert sinks, the actions, and the traces in each PATH.

    Exits 2 for a wrong setting or path, and 3 for a service that cannot be used. Warnings, and
    what is not configured, leave the exit code at 0.
    """
    if not paths and (folder := os.environ.get("RANKWATCH_TRACE_DIR")):
        paths = (Path(folder),)
    try:
        settings = config.load()
    except SettingsError as error:
        findings = [failure("settings", error)]
    else:
        findings = asyncio.run(examine(settings, paths, send_test, role))
    with output.reader_may_leave():
        (_print_json if as_json else _print_text)(findings)
    sys.exit(max(finding.exit_code for finding in findings))


async def examine(
    settings: Settings, paths: Sequence[Path], send_test: bool, role: Role | None = None
) -> list[Finding]:
    """All checks run at once, so that several outages take no longer than one."""
    role = role or ("worker" if settings.redis else "producer")
    in_kafka, in_redis, alerts, acting, folders = await asyncio.gather(
        kafka.look(settings, role),
        redis.look(settings),
        sinks.look(settings, send_test),
        actions.look(settings),
        asyncio.gather(*(traces.look(path, settings) for path in paths)),
    )
    findings = [Finding("settings", "ok", f"valid, with the prefix {settings.prefix}")]
    findings += signing.look(settings)
    if isinstance(in_kafka, Finding):
        findings.append(in_kafka)
    else:
        findings += kafka.judge(in_kafka, settings, role, in_redis.partitions)
    findings += [*in_redis.findings, *alerts, *acting]
    findings += [each for folder in folders for each in folder]
    if not paths:
        findings.append(Finding("traces", "skipped", "no PATH was given"))
    return findings


def _print_text(findings: Sequence[Finding]) -> None:
    width = max(len(printable(finding.check)) for finding in findings)
    for finding in findings:
        status = click.style(f"{finding.status:<7}", fg=_COLOURS[finding.status])
        click.echo(f"{status}  {printable(finding.check):<{width}}  {printable(finding.detail)}")
        if finding.fix:
            click.echo(f"{'':<{width + 9}}  fix: {printable(finding.fix)}")
    counts = Counter(finding.status for finding in findings)
    click.echo(f"\n{counted(counts['failed'], 'failure')}, {counted(counts['warning'], 'warning')}")


def _print_json(findings: Sequence[Finding]) -> None:
    checks = [
        {"check": f.check, "status": f.status, "detail": printable(f.detail), "fix": f.fix}
        for f in findings
    ]
    healthy = not any(finding.exit_code for finding in findings)
    output.print_document(ok=healthy, checks=checks)
