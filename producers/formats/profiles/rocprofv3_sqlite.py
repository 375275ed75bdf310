"""rocprofv3's default output since ROCm 7.0: a rocpd database, which is opened in memory."""

import sqlite3
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count

import msgspec

from rankwatch.errors import InputError
from rankwatch.events import Int64
from rankwatch.limits import MAX_WORLD
from rankwatch.producers.formats.profiles.document import Document
from rankwatch.producers.formats.profiles.rocprofv3 import SOURCE, Record, Run, emit, matters

# `stack_id` is what the other formats call the correlation id.
_RECORDS = """
    SELECT guid, category, name, start, "end", tid, stack_id, NULL, NULL FROM regions
    WHERE category LIKE 'RCCL%' OR name LIKE '%Launch%'
    UNION ALL
    SELECT guid, 'KERNEL', name, start, "end", tid, stack_id, agent_abs_index, stream_id
    FROM kernels WHERE name LIKE '%ccl%'
"""
_Row = tuple[str, str, str, int, int, int | None, int | None, int | None, int | None]
_STEPS_PER_CHECK = 10_000
_STEPS_PER_BYTE = 20  # A view is a program, which a damaged file may never let end.
_MAX_VALUE_BYTES = 4 << 20


class _Environment(msgspec.Struct, rename="upper"):
    """The one variable that is read: the others may hold secrets."""

    rank: int = -1


class RocpdReader(Document):
    name = SOURCE
    binary = True

    @staticmethod
    def recognises(line: bytes) -> bool:
        return line.startswith(b"SQLite format 3\0")

    def _parse(self, data: bytearray) -> None:
        if b"rocpd_" not in data:
            raise InputError("an SQLite database, but not one of rocprofv3")
        data[18:20] = b"\1\1"  # A database in memory cannot be in write-ahead mode.
        checks, most = count(), len(data) * _STEPS_PER_BYTE // _STEPS_PER_CHECK
        try:
            with _opened(data) as database:
                database.text_factory = lambda text: text.decode(errors="replace")
                database.set_progress_handler(lambda: next(checks) > most, _STEPS_PER_CHECK)
                runs = self._runs(database)
        except (sqlite3.Error, msgspec.ValidationError, UnicodeError) as error:
            raise InputError(
                f"the rocpd database is cut short, damaged or of an unknown version ({error}): "
                "copy it again, or record with --output-format csv"
            ) from None
        emit(runs, self._out)

    def _runs(self, database: sqlite3.Connection) -> list[Run]:
        runs: defaultdict[str, Run] = defaultdict(Run)
        for row in database.execute("SELECT guid, pid, hostname FROM processes"):
            guid, pid, host = msgspec.convert(row, tuple[str, Int64 | None, str | None])
            runs[guid] = Run(pid, host)
        with suppress(sqlite3.OperationalError):  # The path may still tell the rank.
            for guid, text in database.execute("SELECT guid, environment FROM rocpd_info_process"):
                runs[guid].rank = _rank_in(text)
        for number, row in enumerate(database.execute(_RECORDS), 1):
            try:
                guid, domain, name, start, end, thread, stack, *stream = msgspec.convert(row, _Row)
                if matters(domain, name):
                    runs[guid].add(domain, Record(start, end, name, thread, stack, tuple(stream)))
            except (msgspec.ValidationError, ValueError) as error:
                self._out.skip(1, f"record {number}: {error}")
        return list(runs.values())


@contextmanager
def _opened(data: bytearray) -> Iterator[sqlite3.Connection]:
    if sys.version_info >= (3, 11):
        with closing(sqlite3.connect(":memory:")) as database:
            database.deserialize(data)
            database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE_BYTES)
            yield database
    else:  # Python 3.10 opens only files, and keeps SQLite's own limit of 1 GB for a value.
        with tempfile.NamedTemporaryFile(prefix="rankwatch-") as copy:
            copy.write(data)
            copy.flush()
            with closing(sqlite3.connect(copy.name)) as database:
                yield database


def _rank_in(environment: str) -> int | None:
    try:
        rank = msgspec.json.decode(environment, type=_Environment, strict=False).rank
    except (msgspec.DecodeError, TypeError, RecursionError):
        return None
    return rank if 0 <= rank < MAX_WORLD else None
