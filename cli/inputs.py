"""What `tail` and `watch` read: paths to follow, exporters to scrape, and NCCL's RAS."""

from collections.abc import Sized

import click

from rankwatch.settings import Settings

scrape_option = click.option(
    "--scrape",
    metavar="URL",
    multiple=True,
    help="A GPU exporter to scrape; may be repeated [RANKWATCH_SCRAPE].",
)

ras_option = click.option(
    "--ras",
    metavar="HOST:PORT",
    multiple=True,
    help="NCCL's RAS of the job, usually localhost:28028; may be repeated [RANKWATCH_RAS].",
)


def require_input(paths: Sized, settings: Settings) -> None:
    asked = settings.scrape_urls, settings.ras_addresses, settings.kernel_log, settings.ports
    if not paths and not any(asked):
        raise click.UsageError(
            "nothing to read: give a PATH to follow, --scrape URL or --ras HOST:PORT"
        )
