"""Splits a line of a kernel log into its time, its host and its message."""

import re
from contextlib import suppress
from datetime import datetime, timezone
from typing import NamedTuple

import orjson

from rankwatch.producers.formats.base.bounded import keep
from rankwatch.producers.formats.base.times import iso_time
from rankwatch.producers.formats.telemetry.records import MAX_PROCESSES, name, time_ns
from rankwatch.units import SECOND

_NO_YEAR = 1972
"""A leap year, which stands in where a line gives none."""
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_DATE = (
    rf"(?:[A-Za-z]{{2,3}} )?(?:(?P<iso>\d{{4}}-\d\d-\d\d[T ]{_CLOCK}(?:Z|[+-]\d\d(?::?\d\d)?)?)"
    r"(?: (?P<zone>[A-Z]{3,5}|[+-]\d\d(?::?\d\d)?)(?= \S+ \S+:))?"
    rf"|(?P<month>[^\W\d]{{3,5}})\.? +(?P<day>\d\d?) (?:(?P<early>\d{{4}}) )?(?P<clock>{_CLOCK})"
    r"(?: (?P<year>\d{4})(?=\]| \S+ \S+:))?|(?P<unix>\d{10}\.\d{1,9}))"
)
_UPTIME = r"\[ *(?P<uptime>\d{1,9}\.\d{1,9})(?: *< *[\d.]+>)?\](?:\[ *[TC]\d+\])?"
_LEVEL = r"(?:<\d{1,3}>(?:1 )?|kern *: *\w+ *: )?"
_SYSLOG = re.compile(
    rf"{_LEVEL}(?:{_DATE}|{_UPTIME})\s+(?:(?P<host>\w[\w.-]*)\s+)??(?:kern\.\w+ )?"
    r"(?:(?P<kernel>kernel(?:\[\d+\])?:|kernel - - -)|(?P<tag>[^\s:]+:)(?= ))\s*(?P<text>.*)"
)
_DMESG = re.compile(rf"{_LEVEL}(?:{_UPTIME}|\[?{_DATE}\]?)\s+(?P<text>.*)")
_KMSG = re.compile(r"(?P<level>\d{1,4}),\d+,(?P<micros>\d{1,16})(?:,[^;]*)?;(?P<text>.*)")
_OTHER_STAMP = re.compile(r"\[[^\]]{0,30}\d[:.]\d[^\]]{0,30}\] +(?P<text>.*)")
"""As of `dmesg -H`, whose times are too coarse or relative."""
_LABELLED = re.compile(r"(?!kernel:)(?P<host>[A-Za-z][\w.-]*): (?P<line>.*)")
"""As pdsh and clush gather the lines of many hosts."""
_CONTINUES = re.compile(r"NVRM: (?!Xid|GPU|The )")
_INNER_UPTIME = re.compile(rf"{_UPTIME} *")


class Line(NamedTuple):
    text: str
    host: str | None = None
    ts: int | None = None
    uptime_ns: int | None = None
    exact: bool = False
    """Its time has a year and a zone."""
    tagged: bool = False
    """It says that it is the kernel's."""


class Splitter:
    """Of one log. Only the first line of a message has its time and its host."""

    def __init__(self) -> None:
        self._last: dict[str | None, Line] = {}

    def split(self, text: str) -> Line:
        label, rest = _unlabelled(text)
        line = split(text)
        if line is None and label in self._last and _CONTINUES.match(rest):
            return self._last[label]._replace(text=rest)
        return keep(self._last, label, line or Line(text), MAX_PROCESSES)


def split(text: str) -> Line | None:
    """None for a line in no known form. Raises ValueError for a time that cannot be read."""
    label, rest = _unlabelled(text)
    line = _split(rest)
    return line._replace(host=line.host or label) if line else None


def _unlabelled(text: str) -> tuple[str | None, str]:
    match = _LABELLED.match(text)
    if match and match["host"] not in ("NVRM", "kern"):
        return name(match["host"]), match["line"].lstrip()
    return None, text


def _split(text: str) -> Line | None:
    if text.startswith("{"):
        return _journal_record(text)
    if record := _KMSG.match(text):
        message = record["text"].replace("\\x0a", " ")
        return Line(message, uptime_ns=int(record["micros"]) * 1000, tagged=True)
    match = _SYSLOG.match(text)
    if match and match["kernel"]:
        message = match["text"]
        if inner := _INNER_UPTIME.match(message):
            message = message[inner.end() :]
        host = None if match["host"] in (None, "localhost") else name(match["host"])
        return _timed(match, Line(message, host, tagged=True))
    if match := _DMESG.match(text):
        return _timed(match, Line(match["text"]))
    match = _OTHER_STAMP.match(text)
    return Line(match["text"]) if match else None


def is_syslog(text: str) -> bool:
    """Whether it is a line of a system's log, by whichever program."""
    match = _SYSLOG.match(text)
    return bool(match and (match["kernel"] or match["host"])) or '"__REALTIME_TIMESTAMP"' in text


def with_year(ts: int, near_ns: int) -> int:
    """A time that came without a year, in the year that brings it closest to `near_ns`."""
    if not lacks_year(ts):
        return ts
    when = datetime.fromtimestamp(ts // SECOND, timezone.utc).replace(tzinfo=None)
    year, times = datetime.fromtimestamp(near_ns // SECOND, timezone.utc).year, []
    for candidate in range(max(year - 4, _NO_YEAR + 1), year + 2):
        with suppress(ValueError):
            times.append(_ns(when.replace(year=candidate)) + ts % SECOND)
    return min(times, key=lambda time: abs(time - near_ns), default=ts)


def lacks_year(ts: int) -> bool:
    return datetime.fromtimestamp(ts // SECOND, timezone.utc).year == _NO_YEAR


def _timed(match: re.Match[str], line: Line) -> Line:
    if match["uptime"]:
        return line._replace(uptime_ns=_seconds(match["uptime"]))
    if match["unix"]:
        return line._replace(ts=time_ns(_seconds(match["unix"])), exact=True)
    if match["iso"]:
        zone = {"UTC": "Z", "GMT": "Z"}.get(match["zone"], match["zone"] or "")
        zone = "" if zone.isalpha() and zone != "Z" else zone
        when = iso_time(match["iso"].replace(",", ".") + zone)
        return line._replace(ts=_ns(when), exact=when.tzinfo is not None)
    if (month := match["month"].lower()) not in _MONTHS:
        raise ValueError(f"the month {month!r} is not in English: save the log with LC_ALL=C")
    year = match["year"] or match["early"]
    date = f"{year or _NO_YEAR}-{_MONTHS.index(month) + 1:02}-{int(match['day']):02}"
    clock = match["clock"].replace(",", ".")
    return line._replace(ts=_ns(iso_time(f"{date}T{clock}{'' if year else 'Z'}")))


def _journal_record(text: str) -> Line | None:
    try:
        record = orjson.loads(text)
        if record["_TRANSPORT"] != "kernel" or not isinstance(record["MESSAGE"], str):
            return None
        host, ts = record.get("_HOSTNAME"), time_ns(int(record["__REALTIME_TIMESTAMP"]) * 1000)
        return Line(record["MESSAGE"], name(host) if host else None, ts, exact=True, tagged=True)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _seconds(text: str) -> int:
    whole, _, fraction = text.partition(".")
    return int(whole) * SECOND + int(f"{fraction:0<9}")


def _ns(when: datetime) -> int:
    """A time without a zone is taken for this machine's local time."""
    try:
        return time_ns(round(when.timestamp() * 1e6) * 1000)
    except (OverflowError, OSError):
        raise ValueError("the time is out of range") from None
