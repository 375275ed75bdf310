"""`rankwatch rules`: thresholds per job pattern, changed without a restart."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

import click

from rankwatch.cli import config, output
from rankwatch.errors import SettingsError
from rankwatch.job_rules import KEYS, Override, RuleBook
from rankwatch.rules import Rules
from rankwatch.settings import Settings
from rankwatch.sinks.redis.connection import connect
from rankwatch.sinks.redis.overrides import Overrides
from rankwatch.text import printable

T = TypeVar("T")

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group("rules", invoke_without_command=True)
@_json_option
@click.pass_context
def command(context: click.Context, as_json: bool) -> None:
    """Show or change the thresholds of jobs. Workers follow a change within seconds.

    A PATTERN is a glob, such as 'llama-*'. With no command, lists the patterns.
    """
    if context.invoked_subcommand is None:
        context.invoke(list_patterns, as_json=as_json)


@command.command("list")
@_json_option
def list_patterns(as_json: bool) -> None:
    """List the patterns. Where several match a job, the later one wins."""
    layers = _layers(config.load())
    if _wants_json(as_json):
        rows = [{"jobs": o.jobs, "source": source, "rules": o.values} for source, o in layers]
        _print_json(patterns=rows)
    elif layers:
        rows_of_text = [(o.jobs, source, _spell(o.values)) for source, o in layers]
        _print_table([("JOBS", "SOURCE", "THRESHOLDS"), *rows_of_text])
    else:
        click.echo("No pattern has thresholds of its own. Try: rankwatch rules set --help")


@command.command("set")
@click.argument("pattern")
@click.argument("assignments", metavar="KEY=VALUE...", nargs=-1, required=True)
def set_rules(pattern: str, assignments: tuple[str, ...]) -> None:
    """Set thresholds for the jobs that match PATTERN.

    For example: rankwatch rules set 'llama-*' stall_min_s=30. `rankwatch rules show JOB` lists
    the keys.
    """
    values = dict(map(_assignment, assignments))
    _print_pattern(pattern, _in_redis(config.load(), lambda stored: stored.set(pattern, values)))


@command.command("unset")
@click.argument("pattern")
@click.argument("keys", metavar="[KEY]...", nargs=-1)
def unset_rules(pattern: str, keys: tuple[str, ...]) -> None:
    """Remove some thresholds of PATTERN, or with no KEY all of them."""
    _print_pattern(pattern, _in_redis(config.load(), lambda stored: stored.unset(pattern, keys)))


@command.command("show")
@click.argument("job")
@_json_option
def show(job: str, as_json: bool) -> None:
    """Show the thresholds that JOB is judged by, and where each comes from."""
    settings = config.load()
    layers = _layers(settings)
    values, sources = _trace(job, settings, layers)
    if _wants_json(as_json):
        _print_json(job=job.encode(errors="replace").decode(), rules=values, sources=sources)
    else:
        _print_table([(key, _number(values[key]), sources[key]) for key in KEYS])


def _trace(
    job: str, settings: Settings, layers: Sequence[tuple[str, Override]]
) -> tuple[dict[str, float], dict[str, str]]:
    """Each threshold of `job`, and the layer that last set or moved it."""
    defaults = Rules()
    values = {key: getattr(settings, key) for key in KEYS}
    sources = {
        key: "default" if values[key] == getattr(defaults, key) else "settings" for key in KEYS
    }
    rules: Rules = settings
    for source, override in layers:
        book = RuleBook(rules, [override])
        if book.matching(job):
            rules = book.rules_for(job)
            for key in KEYS:
                if key in override.values or getattr(rules, key) != values[key]:
                    values[key], sources[key] = getattr(rules, key), f"{source} {override.jobs}"
    return values, sources


def _layers(settings: Settings) -> list[tuple[str, Override]]:
    async def read(overrides: Overrides) -> list[Override]:
        await overrides.load()
        for problem in overrides.problems:
            output.note(problem)
        return overrides.stored

    if not settings.redis:
        output.note("no Redis is configured, so this shows only the settings")
    stored = _in_redis(settings, read) if settings.redis else []
    return [("job_rules", o) for o in settings.overrides] + [("redis", o) for o in stored]


def _in_redis(settings: Settings, action: Callable[[Overrides], Awaitable[T]]) -> T:
    async def main() -> T:
        async with connect(settings) as client:
            return await action(Overrides(client, settings))

    with output.interruptible():
        return asyncio.run(main())


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise SettingsError(
            f"{text} is not KEY=VALUE: write it as stall_min_s=30, and quote the pattern"
        )
    return key.strip(), value.strip()


def _wants_json(as_json: bool) -> bool:
    """The flag may come before the subcommand, or after it."""
    group = click.get_current_context().parent
    return as_json or bool(group and group.params["as_json"])


def _number(value: float) -> str:
    return f"{value:.10g}"


def _spell(values: Mapping[str, float]) -> str:
    return " ".join(f"{key}={_number(values[key])}" for key in KEYS if key in values)


def _print_pattern(pattern: str, values: Mapping[str, float]) -> None:
    click.echo(f"{printable(pattern)}: {_spell(values) or 'nothing is set now'}")


def _print_table(rows: Sequence[tuple[str, str, str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    first, second = (max(len(row[column]) for row in cells) for column in (0, 1))
    with output.reader_may_leave():
        for row in cells:
            click.echo(f"{row[0]:<{first}}  {row[1]:<{second}}  {row[2]}")


def _print_json(**keys: object) -> None:
    with output.reader_may_leave():
        output.print_document(**keys)
