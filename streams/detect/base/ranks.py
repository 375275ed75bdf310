"""The ranks of an attempt, both as objects for the rules and as arrays for all that scans them.

A window that comes in a sheet only updates the arrays. It is unpacked when somebody asks for its
rank, as a rule may for any that it likes.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, KeysView, Mapping
from functools import cached_property
from math import isnan

import msgspec
import numpy as np

from rankwatch.events import LARGEST_NUMBER
from rankwatch.hardware import host_key
from rankwatch.streams.detect.base.clock import observe_all
from rankwatch.streams.detect.base.rank import TAKEN, Rank
from rankwatch.streams.tables import rows as row
from rankwatch.streams.tables.arrays import Flags, Ints, ranges
from rankwatch.streams.tables.rows import ROW, Rows
from rankwatch.units import DATES_FROM_NS
from rankwatch.windows import Mark, Sheet, Sums, Window, unpack_sums, unpack_windows

HEARD = np.dtype(
    [
        (name, "<i8")
        for name in (
            *("heard_ns", "has_offset", "offset_ns", "candidate_ns", "steady"),
            *("has_mark", "mark_index", "mark_end_ns", "mark_wall_ns", "mark_wait_ns"),
            "place",  # Of its window among its host's, while it is unread.
        )
    ]
)
"""What `Rank` holds besides its window."""
PACE = np.dtype([(name, float) for name in ("excess", "usual_own_ns", "recent_own_ns")])
"""Written by the detectors of pace. The objects get it only for a snapshot."""

_DATED = row.EXITED | row.GOODBYE | row.TIMED_OUT
"""We note when we first see one of these, so a window that changes one is read at once."""


class Unread(msgspec.Struct):
    """In a snapshot, the ranks that are described whole by arrays and their hosts' windows."""

    order: list[int]
    """The numbers of all ranks, these and the others."""
    hosts: list[bytes]
    host_of: list[int]
    """For each of `rows`, an index into `hosts`."""
    rows: bytes
    heard: bytes
    pace: bytes

    def restore(self, others: dict[int, Rank]) -> dict[int, Rank]:
        """All ranks. Raises ValueError."""
        hosts, ranks = [*map(unpack_windows, self.hosts)], dict(others)
        tables = zip((self.rows, self.heard, self.pace), (ROW, HEARD, PACE), strict=True)
        rows, heard, pace = (np.frombuffer(table, kind) for table, kind in tables)
        try:
            for at, number, its_heard, its_pace in zip(
                self.host_of, rows["rank"].tolist(), heard.tolist(), pace.tolist(), strict=True
            ):
                host = hosts[at]
                window = host.windows[its_heard[-1]]
                rank = ranks[number] = Rank(window, host.host, host.origin, host.partition, 0)
                _refresh(rank, window, its_heard)
                _set_pace(rank, *its_pace)
            return {number: ranks[number] for number in self.order}
        except LookupError:
            raise ValueError("the unread windows do not fit their rows") from None


class Ranks(Mapping[int, Rank]):
    """By number. Each has a slot, its index in the arrays, in the order in which they came.

    Call `changed` after changing a rank.
    """

    def __init__(self, ranks: dict[int, Rank]) -> None:
        self.looks = 0
        """How often a rank was asked for, as a measure of the work that the rules have done."""
        self._ranks = ranks
        self._start()

    def _start(self) -> None:
        self.highest = max(self._ranks, default=None)
        self._slots = {number: slot for slot, number in enumerate(self._ranks)}
        self._rows, self._heard, self._pace = (np.zeros(0, kind) for kind in (ROW, HEARD, PACE))
        self._changed = set(self._ranks)
        """Those whose object is newer than the arrays."""
        self._added = set(self._ranks)
        self._carried = {number for number, rank in self._ranks.items() if rank.carried}
        self._unread: dict[int, bytes] = {}
        """Those whose arrays are newer than the object, each with its host's packed windows."""
        self._order: tuple[Ints, Ints] | None = None

    def __getitem__(self, number: int) -> Rank:
        self.looks += 1
        if number in self._unread:
            self._read(self._unread[number])
        return self._ranks[number]

    def __contains__(self, number: object) -> bool:
        return number in self._ranks

    def __iter__(self) -> Iterator[int]:
        return iter(self._ranks)

    def __len__(self) -> int:
        return len(self._ranks)

    def keys(self) -> KeysView[int]:
        return self._ranks.keys()

    def add(self, number: int, rank: Rank) -> None:
        """It replaces any that has this number."""
        if number not in self._slots:
            self._slots[number], self._order = len(self._slots), None
            self.highest = max(number, self.highest or 0)
        self._ranks[number] = rank
        self._unread.pop(number, None)
        self._added.add(number)
        if rank.carried:
            self._carried.add(number)
        self._changed.add(number)

    def changed(self, number: int) -> None:
        self._changed.add(number)

    def take_out(self, numbers: list[int]) -> dict[int, Rank]:
        for rank, pace in zip(self.values(), self.pace.tolist(), strict=True):
            _set_pace(rank, *pace)
        taken = {number: self._ranks.pop(number) for number in numbers}
        self._start()
        return taken

    def as_last_read(self) -> Iterable[Rank]:
        """By slot. Only what never changes of a process, such as its node, is sure to be true."""
        return self._ranks.values()

    def sums(self) -> Iterator[Window | Sums]:
        """By slot, each one's totals as they are now."""
        hosts = {key: unpack_sums(packed) for key, packed in self._unread_hosts().items()}
        places = self.heard["place"].tolist()
        for (number, rank), place in zip(self._ranks.items(), places, strict=True):
            yield hosts[id(self._unread[number])][place] if number in self._unread else rank.window

    def for_snapshot(self) -> tuple[dict[int, Rank], Unread | None]:
        """The ranks as objects, but for those that cost far less to store unread."""
        for number in self._carried | set(self.numbers(self.having(_DATED))):
            self.get(number)  # The arrays do not hold all that is known of these.
        ranks = {n: rank for n, rank in self._ranks.items() if n not in self._unread}
        for number, rank in ranks.items():
            _set_pace(rank, *self._pace.item(self._slots[number]))
        if not self._unread:
            return ranks, None
        hosts, slots = self._unread_hosts(), self.slots(self._unread)[0]
        indexes = {key: index for index, key in enumerate(hosts)}
        host_of = list(map(indexes.__getitem__, map(id, self._unread.values())))
        tables = (array.take(slots).tobytes() for array in (self._rows, self._heard, self._pace))
        return ranks, Unread(list(self._ranks), list(hosts.values()), host_of, *tables)

    def _unread_hosts(self) -> dict[int, bytes]:
        return dict(zip(map(id, self._unread.values()), self._unread.values(), strict=True))

    @property
    def rows(self) -> Rows:
        self._update_arrays()
        return self._rows[: len(self._slots)]

    @property
    def heard(self) -> Rows:
        self._update_arrays()
        return self._heard[: len(self._slots)]

    @property
    def pace(self) -> Rows:
        self._update_arrays()
        return self._pace[: len(self._slots)]

    @property
    def quiet_ns(self) -> Ints:
        rows = self.rows
        quiet_ns: Ints = rows["now_ns"] - rows["progress_ns"]
        return quiet_ns

    def lags_ns(self) -> Ints:
        """Each one's `Rank.lag_ns`."""
        rows, heard = self.rows, self.heard
        lags_ns: Ints = heard["heard_ns"] - heard["offset_ns"] - rows["now_ns"]
        undated = (rows["now_ns"] <= DATES_FROM_NS) | self.having(row.HAS_GAPS)
        for slot in (undated & (heard["has_offset"] == 0)).nonzero()[0].tolist():
            lag_ns = self[int(rows["rank"][slot])].lag_ns
            lags_ns[slot] = max(-LARGEST_NUMBER, min(lag_ns, LARGEST_NUMBER))
        return lags_ns

    def having(self, flags: int) -> Flags:
        """Which ranks have any of these flags of `rows`."""
        found: Flags = self.rows["flags"] & flags != 0
        return found

    def numbers(self, which: Flags | Ints) -> list[int]:
        numbers: list[int] = self.rows["rank"][which].tolist()
        return numbers

    def slots(self, numbers: Iterable[int] | Ints) -> tuple[Ints, Flags]:
        """Each number's slot, and whether it has one. There must be some rank."""
        if not isinstance(numbers, np.ndarray):
            numbers = np.fromiter(numbers, np.int64)
        if self._order is None:
            order = self.rows["rank"].argsort(kind="stable")
            self._order = self.rows["rank"][order], order
        known, order = self._order
        is_gapless = self.highest == len(known) - 1
        places = (numbers if is_gapless else known.searchsorted(numbers)).clip(0, len(known) - 1)
        return order[places], known[places] == numbers

    def on_node(self, node: str) -> int:
        """How many ranks run there."""
        self._update_arrays()
        return self._nodes[node]

    @property
    def node_count(self) -> int:
        self._update_arrays()
        return len(self._nodes)

    @property
    def by_place(self) -> dict[str, list[int]]:
        """Their numbers by each short name of their machine, and by their GPU's UUID."""
        self._update_arrays()
        return self._places

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for number, rank in self._ranks.items():
            names = host_key(rank.node), host_key(rank.window.meta.host or rank.node), rank.gpu[0]
            for name in filter(None, set(names)):
                places.setdefault(name, []).append(number)
        return places

    @cached_property
    def _nodes(self) -> Counter[str]:
        return Counter(rank.node for rank in self._ranks.values())

    def take_rows(self, sheet: Sheet, rows: Rows, offered: Flags, now_ns: int) -> Flags:
        """Takes those offered that only carry on from a rank's last window, and tells which."""
        slots, taken = self.slots(rows["rank"])
        known = self.rows.take(slots)
        taken &= offered & (rows["process"] == known["process"])
        taken &= (rows["started_ns"] == known["started_ns"]) & (rows["spans"] >= known["spans"])
        taken &= (rows["now_ns"] >= known["now_ns"]) & (rows["last_ns"] >= known["last_ns"])
        taken &= (rows["flags"] ^ known["flags"]) & _DATED == 0
        taken &= rows["entered"] - rows["new"] == known["entered"]  # Else some calls were missed.
        has_news = (rows["last_ns"] > known["last_ns"])[taken]
        slots, rows = slots[taken], rows.compress(taken)

        heard = self._heard.take(slots)
        heard["heard_ns"] = now_ns
        counts = np.array(sheet.counts)
        heard["place"] = ranges(np.zeros_like(counts), counts)[taken]
        observe_all(heard, has_news, now_ns - rows["now_ns"], rows["flags"] & row.BEHIND != 0)
        _put(self._rows, slots, rows)
        _put(self._heard, slots, heard)
        hosts = np.array(sheet.hosts, object).repeat(sheet.counts)
        self._unread.update(zip(rows["rank"].tolist(), hosts[taken].tolist(), strict=True))
        return taken

    def take_marks(self, index: int, marks: Rows, offered: Flags) -> Flags:
        """Notes those offered that are later than their rank's last, and tells which."""
        slots, heard = self.slots(marks["rank"])[0], self._heard
        last_ns = heard["mark_end_ns"][slots]
        # Lines without times that were read at once all have the same time.
        later = (marks["end_ns"] > last_ns) | (heard["has_mark"][slots] == 0)
        later |= (marks["end_ns"] == last_ns) & (index > heard["mark_index"][slots])
        taken: Flags = offered & later
        slots = slots[taken]
        heard["has_mark"][slots], heard["mark_index"][slots] = 1, index
        for field in ("end_ns", "wall_ns", "wait_ns"):
            heard[f"mark_{field}"][slots] = marks[field][taken]
        return taken

    def _read(self, packed: bytes) -> None:
        for place, window in enumerate(unpack_windows(packed).windows):
            number = window.meta.rank or 0
            if self._unread.get(number) is packed:
                heard = self._heard[self._slots[number]].item()
                if heard[-1] == place:  # Else it is another process of that rank, on the same host.
                    del self._unread[number]
                    rank = self._ranks[number]
                    window.meta = rank.window.meta
                    _refresh(rank, window, heard)

    def _update_arrays(self) -> None:
        if not self._changed:
            return
        if len(self._slots) > len(self._rows):
            room = max(len(self._slots), len(self._rows) * 3 // 2)
            arrays = self._rows, self._heard, self._pace
            self._rows, self._heard, self._pace = (np.resize(array, room) for array in arrays)
        rows: list[int] = []
        heard: list[int] = []
        for number in self._changed:
            rank = self._ranks[number]
            rows += row.row_of(
                rank.window, rank.origin, rank.partition, rank.goodbye_ns is not None
            )
            clock, mark = rank.clock, rank.mark
            heard += rank.heard_ns, clock.offset_ns is not None, clock.offset_ns or 0
            heard += clock.candidate_ns, clock.steady
            heard += (1, mark.index, mark.end_ns, mark.wall_ns, mark.wait_ns) if mark else _NO_MARK
            heard.append(0)
        slots = [self._slots[number] for number in self._changed]
        self._rows[slots] = np.frombuffer(row.packed(rows), ROW)
        self._heard[slots] = np.frombuffer(row.packed(heard), HEARD)
        for number in self._added:
            rank = self._ranks[number]
            excess = np.nan if rank.excess is None else rank.excess
            self._pace[self._slots[number]] = excess, rank.usual_own_ns, rank.recent_own_ns
        if self._added:
            vars(self).pop("_nodes", None)
            vars(self).pop("_places", None)
        self._changed, self._added = set(), set()


def _put(table: Rows, slots: Ints, rows: Rows) -> None:
    """As whole rows, since numpy would copy them field by field."""
    whole = f"V{table.itemsize}"
    table.view(whole)[slots] = rows.view(whole)


def _refresh(rank: Rank, window: Window, heard: tuple[int, ...]) -> None:
    window.marks = TAKEN
    for lane in window.lanes:
        lane.calls = lane.signatures = TAKEN
    rank.window, clock = window, rank.clock
    rank.heard_ns, has_offset, offset_ns, clock.candidate_ns, clock.steady = heard[:5]
    has_mark, *mark = heard[5:-1]
    clock.offset_ns = offset_ns if has_offset else None
    if has_mark:
        rank.mark = _bare_mark(*mark)


def _set_pace(rank: Rank, excess: float, usual_own_ns: float, recent_own_ns: float) -> None:
    rank.excess = None if isnan(excess) else excess
    rank.usual_own_ns, rank.recent_own_ns = usual_own_ns, recent_own_ns


def _bare_mark(index: int, end_ns: int, wall_ns: int, wait_ns: int) -> Mark:
    """All that is asked of a rank's last mark."""
    return Mark(index, end_ns, wall_ns, wait_ns, 0, 0, TAKEN, TAKEN, None, 0, False, False)


_NO_MARK = (0,) * 5
