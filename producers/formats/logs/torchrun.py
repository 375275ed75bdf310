"""The summary of failed ranks that torchrun prints as it gives up."""

import re
from typing import NamedTuple

from rankwatch.limits import MAX_WORLD
from rankwatch.producers.formats.base.bounded import keep
from rankwatch.producers.formats.logs.prefixes import without_times

FIELD = re.compile(
    r"time {6}: \d{4}-(?P<month>\d\d)-(?P<day>\d\d)_(?P<clock>\d\d:\d\d:\d\d)"
    r"|host {6}: (?P<host>[\w.-]{1,253})"
    r"|rank {6}: (?P<rank>\d{1,7}) \(local_rank(?:: (?P<local>\d{1,4}))?"
    r"|exitcode  : (?P<code>-?\d{1,10}) \(pid: (?P<pid>\d{1,10})\)"
)
_MAX_PREFIX_CHARS = 300


class Failure(NamedTuple):
    rank: int
    host: str | None
    pid: int
    code: int
    """Negative for a signal."""
    date: tuple[int, int, str] | None
    """Month, day and time of day."""
    local_rank: int


class Summaries:
    def __init__(self) -> None:
        self._entries: dict[str, dict[str, str]] = {}
        """By launcher prefix, since the summaries of several hosts may be interleaved."""

    def read(self, field: re.Match[str]) -> Failure | None:
        """Takes one line of an entry, and returns the entry with the last line that matters."""
        writer = without_times(field.string[: field.start()])[-_MAX_PREFIX_CHARS:]
        writer = re.sub(r"\d\d:\d\d:\d\d\S*", "", writer)
        entry = {} if field["clock"] else self._entries.pop(writer, {})
        entry |= {key: value for key, value in field.groupdict().items() if value}
        if not field["code"]:
            keep(self._entries, writer, entry)
            return None
        if int(entry.get("rank", MAX_WORLD)) >= MAX_WORLD:
            return None
        date = (int(entry["month"]), int(entry["day"]), entry["clock"]) if "day" in entry else None
        rank, pid, code = int(entry["rank"]), int(entry["pid"]), int(entry["code"])
        return Failure(rank, entry.get("host"), pid, code, date, int(entry.get("local", 0)))
