"""A job's recent past, in columns small enough to keep for very many ranks. No I/O."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby

import msgspec

from rankwatch.status import JOB_STATES, JobReport, RankStatus
from rankwatch.units import SECOND

COLUMN_NS = 5 * SECOND
MAX_COLUMNS = 180

_NOT_SEEN = "n"
_STATE_LEVELS = {
    "culprit": "C",
    "failed": "F",
    "waiting": "w",
    "starting": "s",
    "unobserved": "u",
    "exited": "x",
}
_EXCESS_STEPS = (0.05, 0.15, 0.4)
_RUNNING_LEVELS = "rabc"


class Column(msgspec.Struct, kw_only=True, gc=False):
    """One job at one moment."""

    time_ns: int
    attempt: int
    state: str
    step: int | None = None
    step_ns: int | None = None
    levels: str
    """A letter for each rank from 0, with a count where it repeats: `w3Cw4` is eight ranks.

    `r` running; `a`, `b`, `c` running with an excess from 5%, 15%, 40%; `C` culprit; `w` waiting;
    `s` starting; `u` unobserved; `x` exited; `F` failed; `n` not seen. Processes without a rank
    come last.
    """


class History(msgspec.Struct):
    columns: list[Column]
    """Oldest first."""


class Recording:
    """A whole replay of one job in at most MAX_COLUMNS, which grow sparser as it goes on."""

    def __init__(self) -> None:
        self.history = History([])
        self._interval_ns = 0

    def is_due(self, now_ns: int) -> bool:
        columns = self.history.columns
        return not columns or now_ns - columns[-1].time_ns >= self._interval_ns

    def add(self, column: Column) -> None:
        columns = self.history.columns
        if columns and columns[-1].time_ns == column.time_ns:
            columns.pop()
        if len(columns) >= MAX_COLUMNS:
            # The more urgent of each pair stays, so that a short fault survives a long trace.
            pairs = (columns[index : index + 2] for index in range(1, len(columns), 2))
            columns[1:] = [min(pair, key=_urgency) for pair in pairs]
            self._interval_ns = (column.time_ns - columns[0].time_ns) // len(columns)
        columns.append(column)


def _urgency(column: Column) -> int:
    return JOB_STATES.index(column.state)


def sample(report: JobReport) -> Column:
    status = report.status
    runs = ((level, sum(1 for _ in run)) for level, run in groupby(_levels(report.ranks)))
    return Column(
        time_ns=status.updated_ns,
        attempt=status.attempt,
        state=status.state,
        step=status.step,
        step_ns=status.step_ns,
        levels="".join(f"{level}{count}" if count > 1 else level for level, count in runs),
    )


def _levels(ranks: Sequence[RankStatus]) -> Iterator[str]:
    numbered = {rank.rank: _level(rank) for rank in ranks if rank.rank is not None}
    yield from (numbered.get(number, _NOT_SEEN) for number in range(max(numbered, default=-1) + 1))
    yield from (_level(rank) for rank in ranks if rank.rank is None)


def _level(rank: RankStatus) -> str:
    running = _RUNNING_LEVELS[bisect_right(_EXCESS_STEPS, rank.excess or 0.0)]
    return _STATE_LEVELS.get(rank.state, running)
