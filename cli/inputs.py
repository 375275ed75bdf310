"""What `tail` and `watch` read: paths to follow, and exporters to scrape."""

from collections.abc import Sized

import click

from rankwatch.settings import Settings

scrape_option = click.option(
    "--scrape",
    metavar="URL",
    multiple=True,
    help="A GPU exporter to scrape; may be repeated [RANKWATCH_SCRAPE].",
)


def require_input(paths: Sized, settings: Settings) -> None:
    if not paths and not settings.scrape_urls:
        raise click.UsageError("nothing to read: give a PATH to follow, or --scrape URL")
