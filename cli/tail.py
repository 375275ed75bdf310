"""`rankwatch tail`: the producer, from trace files to Kafka."""

import hashlib
import logging
import os
import signal
import threading
from collections.abc import Sequence
from pathlib import Path

import click

from rankwatch.cli.config import load
from rankwatch.cli.inputs import require_input, scrape_option
from rankwatch.producers.kafka import Publisher, bootstrap_servers
from rankwatch.producers.scraper import Scraper, origin_of
from rankwatch.producers.shipper import Shipper
from rankwatch.producers.tailer import Tailer
from rankwatch.settings import Settings

log = logging.getLogger(__name__)


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(readable=False))
@click.option("--job", metavar="NAME", help="The job's name, whatever the traces say.")
@click.option("--node", metavar="NAME", help="This machine's name, as alerts should give it.")
@click.option("--state-dir", metavar="DIR", help="Where to save the position, for a restart.")
@scrape_option
def command(
    paths: tuple[str, ...],
    job: str | None,
    node: str | None,
    state_dir: str | None,
    scrape: tuple[str, ...],
) -> None:
    """Follow trace files and publish them to Kafka.

    Each PATH is a file or a folder, and need not exist yet. RANKWATCH_KAFKA names the brokers.
    """
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    settings = load(job=job, node=node, state_dir=state_dir, scrape=scrape or None)
    require_input(paths, settings)
    scraper = Scraper(settings, tailing=bool(paths))
    followed = [Path(os.path.abspath(path)) for path in paths]
    folder = Path(settings.state_dir or default_state_dir(followed, settings))
    publisher = Publisher(settings)
    tailer = Tailer(followed, job=settings.job, origin=origin_of(settings), state_dir=folder)
    log.info(
        "following %s into the topic %s", ", ".join(paths) or "exporters", settings.events_topic
    )
    for path in followed:
        if not path.exists():
            log.warning("%s does not exist; it is followed once it does", path)
    scraper.start()
    Shipper(tailer, publisher, settings.poll_s, scraper).run(stop.is_set)


def default_state_dir(paths: Sequence[Path], settings: Settings) -> Path:
    """A position holds only for the same files, sent to the same place under the same name."""
    # Home folders are often shared, while each host has its own files under a path.
    host = os.uname().nodename
    key = host, sorted(paths), sorted(bootstrap_servers(settings)), settings.prefix, settings.job
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "rankwatch", hashlib.sha256(ascii(key).encode()).hexdigest()[:16])
