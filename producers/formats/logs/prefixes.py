"""What the text before a message tells: a time, and perhaps a rank."""

import re
import time
from datetime import datetime

from rankwatch.limits import MAX_WORLD
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.base.times import iso_time
from rankwatch.units import SECOND

_DATED = re.compile(
    r"(\d{4}-\d\d-\d\d)[T _](\d\d:\d\d:\d\d)(?:[.,](\d{1,9}))?(Z|[+-]\d\d:?\d\d)?"
    r"|\[(\d{10})(?:\.(\d{1,9}))?\]"
)
_RANK = re.compile(r"\[rank=?(\d{1,7})\]")
_LATEST_S = 2**62 // SECOND - 1
_DAY_S = 86_400
_COUNTER_STEP_NS = 10  # So small that no length of file looks like a wait.


def rank_in(prefix: str) -> int | None:
    """The innermost rank: a launcher's own prefix, which comes first, may count per host."""
    ranks = _RANK.findall(prefix) if "[rank" in prefix else None
    return int(ranks[-1]) if ranks and int(ranks[-1]) < MAX_WORLD else None


def time_in(prefix: str, zoned_only: bool = False) -> int | None:
    """The first full date and time. Without a zone, it is taken as this machine's local time."""
    if not (found := _DATED.search(prefix)):
        return None
    date, clock, fraction, zone, epoch, epoch_fraction = found.groups("")
    if zoned_only and not (zone or epoch):
        return None
    try:
        seconds = int(epoch or iso_time(f"{date}T{clock}{zone}").timestamp())
    except (ValueError, OverflowError):
        return None
    if not 0 <= seconds <= _LATEST_S:
        return None
    return seconds * SECOND + int((fraction or epoch_fraction).ljust(9, "0"))


def without_times(prefix: str) -> str:
    return _DATED.sub("", prefix)


def latest_time(month: int, day: int, clock: str, now_ns: int | None) -> int | None:
    """When it last was that local date and time, allowing a day for a wrong time zone."""
    now_s = time.time() if now_ns is None else now_ns / SECOND
    newest = datetime.fromtimestamp(now_s + _DAY_S).year
    for year in range(newest, newest - 5, -1):
        try:
            seconds = datetime.fromisoformat(f"{year}-{month:02}-{day:02}T{clock}").timestamp()
        except ValueError:
            continue
        if 0 <= seconds <= now_s + _DAY_S:
            return int(seconds) * SECOND
    return None


class Stamps:
    """Times for lines that have none: when they were read if live, or else merely their order."""

    def __init__(self, out: Output) -> None:
        self._out = out
        self._counter = 0

    def next(self) -> int:
        self._counter += _COUNTER_STEP_NS
        return self._counter if self._out.read_ns is None else self._out.read_ns
