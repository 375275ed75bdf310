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
    if not paths and not settings.scrape_urls and not settings.ras_addresses:
        raise click.UsageError(
            "nothing to read: give a PATH to follow, --scrape URL or --ras HOST:PORT"
        )
