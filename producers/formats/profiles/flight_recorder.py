"""PyTorch's Flight Recorder dumps: the last calls of one rank, and which of them had finished."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from rankwatch.errors import InputError
from rankwatch.events import (
    TRACE_VERSION,
    UNKNOWN_CALL,
    Begin,
    Count,
    End,
    Event,
    Group,
    Meta,
    Timeout,
)
from rankwatch.limits import MAX_GROUPS, MAX_WORLD
from rankwatch.producers.formats.base.bounded import digest
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.profiles import plain_pickle
from rankwatch.producers.formats.profiles.document import Document, JsonDocument
from rankwatch.producers.formats.profiles.operations import collective, comparable_bytes, item_bytes
from rankwatch.producers.formats.profiles.spans import WORLD, group_name, members_in, rank_in
from rankwatch.ranks import RankItem, compress

SOURCE = "flight-recorder"
MAX_ENTRIES = 200_000
_MAX_MEMBERS = 8 * MAX_WORLD  # Characters or items, over all groups: a pickle can repeat one list.
_CACHED_MEMBER_CHARS = 1 << 18
_OPENING_BYTES = 4096
_PICKLED_DICT = re.compile(rb"\x80[\x02-\x05](?:\x95.{8})?\}", re.DOTALL)
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d{1,7})")
_LAST_NUMBER = re.compile(r"(?<![\d.])(\d{1,7})(?:\.[a-z]+)*$", re.IGNORECASE)

_Text = Annotated[str, msgspec.Meta(max_length=1024)]
_Shape = Annotated[list[Count], msgspec.Meta(max_length=64)]


class _OneTensor(msgspec.Struct, array_like=True, gc=False):
    shapes: tuple[_Shape]
    dtypes: tuple[_Text]


class _Entry(msgspec.Struct, gc=False):
    profiling_name: _Text
    time_created_ns: Count
    process_group: tuple[_Text, _Text] | None = None
    pg_id: Count = 0
    collective_seq_id: Count | None = None
    seq_id: Count = 0
    """Until torch 2.3, one counter for all calls."""
    p2p_seq_id: Count = 0
    is_p2p: bool = False
    state: _Text = ""
    retired: bool = False
    time_discovered_completed_ns: Count | None = None
    duration_ms: float | None = None
    input_sizes: Any = None
    input_dtypes: Any = None

    @property
    def number(self) -> int:
        """Counts the collectives of its group from 1."""
        return self.seq_id if self.collective_seq_id is None else self.collective_seq_id


class _Kind(NamedTuple):
    """What an entry's `profiling_name` and group tell. A dump has few kinds, and many entries."""

    group: str
    operation: str
    on_host: bool
    collective: str | None
    """Its name in events. None for a send or receive."""
    transfer: tuple[str, int] | None
    """The direction, and the peer's index in the group."""
    sized: bool


class _Config(msgspec.Struct):
    desc: _Text = ""
    ranks: Any = None


class _Status(msgspec.Struct):
    last_enqueued_collective: int = -1
    last_completed_collective: int = -1


class _Dump(msgspec.Struct):
    entries: list[Any] | None = None
    pg_config: Annotated[dict[_Text, _Config], msgspec.Meta(max_length=MAX_GROUPS)] = {}
    pg_status: Annotated[dict[_Text, _Status], msgspec.Meta(max_length=MAX_GROUPS)] = {}
    nccl_version: _Text = ""
    comm_lib_version: _Text = ""


_Call = tuple[_Entry, _Kind, bool, bool]
"""Also whether it had finished, and whether it is part of a batch."""


class DumpJsonReader(JsonDocument):
    name = SOURCE
    signature = re.compile(rb'"(?:pg_config|pg_status)"\s*:\s*\{|"profiling_name"\s*:')

    def _parse(self, data: bytearray) -> None:
        _emit(self._json(data, dict), self._out)


class DumpPickleReader(Document):
    name = SOURCE
    binary = True

    @staticmethod
    def recognises(line: bytes) -> bool:
        return _PICKLED_DICT.match(line) is not None

    def read(self, block: bytes, line: int, count: int) -> None:
        unchecked = len(self._data) < _OPENING_BYTES
        super().read(block, line, count)
        if unchecked and len(self._data) >= _OPENING_BYTES:
            _check_opening(self._data)

    def _parse(self, data: bytearray) -> None:
        _check_opening(data)
        _emit(plain_pickle.load(data), self._out)


def _check_opening(data: bytearray) -> None:
    """Spares reading a pickled data set or checkpoint to its end."""
    if not any(key in data[:_OPENING_BYTES] for key in (b"entries", b"pg_config")):
        raise InputError("a pickle, but not a Flight Recorder dump")


def _emit(content: object, out: Output) -> None:
    try:
        dump = msgspec.convert(content, _Dump, strict=False)  # JSON dumps quote their counters.
    except msgspec.ValidationError as error:
        raise InputError(f"not a Flight Recorder dump as this release knows it: {error}") from None
    if dump.entries is None:
        dump.entries = _no_entries(dump)
    if len(dump.entries) > MAX_ENTRIES:
        raise InputError(f"the dump has over {MAX_ENTRIES:,} entries: lower TORCH_FR_BUFFER_SIZE")
    entries = _entries(dump.entries, out)
    kinds = [_kind(entry.profiling_name, entry.process_group or entry.pg_id) for entry in entries]
    used = {kind.group for kind in kinds}
    groups = _groups(dump, used)
    world = _last(groups[WORLD]) + 1 if groups.get(WORLD) else None
    calls = _events(_calls(entries, kinds, dump), groups, out)
    start_ns = calls[0].ts if calls else out.read_ns or 0
    events: list[Event] = [Group(start_ns, name, _items(ranks)) for name, ranks in groups.items()]
    rank = _rank(out, world, groups)
    if rank is not None:
        # Where no members are listed, they are the ranks that show a call. Only a bound on the
        # size is known, so the global rank serves as the index.
        unlisted = sorted(used - groups.keys())
        if len(unlisted) > MAX_GROUPS:
            out.skip(1, f"over {MAX_GROUPS:,} groups: the rest have no known members")
            del unlisted[MAX_GROUPS:]
        events += [Group(start_ns, name, [], world or MAX_WORLD, rank) for name in unlisted]
    events += calls
    on_nccl = bool(dump.nccl_version or dump.comm_lib_version)
    meta = Meta(
        start_ns,
        TRACE_VERSION,
        rank=rank,
        proc=_identity(dump, entries),
        world=world,
        source=SOURCE,
        gaps=("history",),
        enqueues=not all(kind.on_host for kind in kinds) if entries else on_nccl,
    )
    out.emit(meta, events)


def _no_entries(dump: _Dump) -> list[Any]:
    """A JSON dump leaves an empty list out, and so does one that was asked for no calls."""
    statuses = dump.pg_status.values()
    if any(s.last_enqueued_collective != s.last_completed_collective for s in statuses):
        raise InputError("the dump leaves out its unfinished calls: dump with includeCollectives")
    if not dump.pg_config:
        raise InputError("a Flight Recorder dump without calls or groups: set TORCH_FR_BUFFER_SIZE")
    return []


def _entries(records: list[Any], out: Output) -> list[_Entry]:
    entries = []
    for number, record in enumerate(records, 1):
        try:
            entries.append(msgspec.convert(record, _Entry, strict=False))
        except msgspec.ValidationError as error:
            out.skip(1, f"entry {number}: {error}")
    return entries


@lru_cache(maxsize=256)
def _kind(profiling_name: str, group: tuple[str, str] | int) -> _Kind:
    operation = profiling_name.rpartition(":")[2]
    transfer = _TRANSFER.match(operation)
    is_p2p = operation.startswith(("send", "recv"))
    return _Kind(
        group=group_name(*group) if isinstance(group, tuple) else group_name(str(group), ""),
        operation=operation,
        on_host=profiling_name.startswith("gloo:"),
        collective=None if is_p2p else collective(operation) or UNKNOWN_CALL,
        transfer=(transfer[1], int(transfer[2])) if transfer else None,
        sized="coalesced" not in operation and "sparse" not in operation,
    )


def _identity(dump: _Dump, entries: list[_Entry]) -> str:
    """A dump names no process, so each stands for one of its own."""
    times = [entry.time_created_ns for entry in entries[-1:]]
    counters = sorted(
        (key, s.last_enqueued_collective % 2**63) for key, s in dump.pg_status.items()
    )
    return digest(times, counters)


def _groups(dump: _Dump, used: set[str]) -> dict[str, Sequence[int]]:
    """The members of each group that the dump states. The default group may have none listed."""
    tables = [config.ranks for config in dump.pg_config.values()]
    if sum(len(ranks) for ranks in tables if isinstance(ranks, str | list | tuple)) > _MAX_MEMBERS:
        raise InputError("the dump's groups have more members than any job")
    groups: dict[str, Sequence[int]] = {WORLD: ()}
    for name, config in dump.pg_config.items():
        ranks = _members(config.ranks)
        if name and ranks:
            groups[group_name(name, config.desc)] = ranks
        elif ranks and used <= {WORLD} and list(ranks) == list(range(len(ranks))):
            # gloo files every group under one empty name, so this holds only if there is one.
            groups[WORLD] = groups[WORLD] or ranks
    return groups


def _members(stated: object) -> Sequence[int]:
    cached = isinstance(stated, str) and len(stated) <= _CACHED_MEMBER_CHARS
    return (_evenly_spaced(stated) if cached else None) or members_in(stated)


@lru_cache(maxsize=32)
def _evenly_spaced(text: str) -> range | None:
    """Every dump of a job lists the whole world, so reading each list anew takes quadratic time."""
    ranks = members_in(text)
    if len(ranks) < 3 or ranks[0] >= ranks[1]:
        return None
    spaced = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
    return spaced if len(spaced) == len(ranks) and list(spaced) == ranks else None


def _last(ranks: Sequence[int]) -> int:
    return ranks[-1] if isinstance(ranks, range) else max(ranks)


def _items(ranks: Sequence[int]) -> list[RankItem]:
    if isinstance(ranks, range):
        return [(ranks.start, ranks.stop, ranks.step)]
    return compress(sorted(set(ranks)))


def _rank(out: Output, world: int | None, groups: dict[str, Sequence[int]]) -> int | None:
    """From the file's name, else its folder's, else the one rank that is in all its groups."""
    name = out.path.name
    number = _LAST_NUMBER.search(name)
    for rank in (rank_in(Path(name)), int(number[1]) if number else None, rank_in(out.path)):
        if rank is not None and rank < (world or MAX_WORLD):
            return rank
    sets = [set(ranks) for ranks in groups.values() if ranks]
    if sets and len(common := set.intersection(*sets)) == 1:
        return common.pop()
    out.skip(1, "the dump's rank is unknown: end the file's name with it, as in rank_3")
    return None


def _calls(entries: list[_Entry], kinds: list[_Kind], dump: _Dump) -> Iterator[_Call]:
    """A coalesced batch's entries share their counters, and only the last has a state."""
    batches: dict[tuple[str, int, int], list[tuple[_Entry, _Kind]]] = {}
    if any(kind.operation == "coalesced" for kind in kinds):
        for entry, kind in zip(entries, kinds, strict=True):
            key = kind.group, entry.number, entry.p2p_seq_id
            batches.setdefault(key, []).append((entry, kind))
    for entry, kind in zip(entries, kinds, strict=True):
        batch = batches[kind.group, entry.number, entry.p2p_seq_id] if batches else ()
        if len(batch) < 2 or batch[-1][1].operation != "coalesced":
            yield entry, kind, _finished(entry, kind, dump), False
        elif entry is batch[0][0] or kind.transfer:
            yield entry, kind, _finished(*batch[-1], dump), True


def _finished(entry: _Entry, kind: _Kind, dump: _Dump) -> bool:
    if entry.state == "completed" or not entry.retired:
        return entry.state == "completed"
    # gloo shows completion only by retiring a call. NCCL also retires the calls that it aborts.
    if kind.on_host or (status := dump.pg_status.get(str(entry.pg_id))) is None:
        return True
    return status.last_completed_collective == status.last_enqueued_collective or (
        (entry.p2p_seq_id if entry.is_p2p else entry.number) <= status.last_completed_collective
    )


def _events(calls: Iterator[_Call], groups: dict[str, Sequence[int]], out: Output) -> list[Event]:
    """Begins and ends in time order, then a timeout if a call is unfinished."""
    events: list[Event] = []
    pending: Counter[tuple[str, str, int]] = Counter()
    stalled = False
    ts = 0
    for span, (entry, kind, finished, batched) in enumerate(calls):
        if entry.time_created_ns > ts:  # The record order holds even if the clock was set.
            ts = entry.time_created_ns
        if kind.transfer:
            direction, index = kind.transfer
            peer = None if finished else _global_rank(index, kind.group, groups)
            if peer is None:
                begin = Begin(ts, span, "call", direction)
            else:
                # NCCL counts a group's transfers together, so only the pending ones can be paired.
                key = kind.group, direction, peer
                begin = Begin(ts, span, "p2p", direction, kind.group, pending[key], peer)
                pending[key] += 1
        elif entry.is_p2p or not kind.collective or not (number := entry.number):
            begin = Begin(ts, span, "call", kind.operation[:64])
        else:
            begin = Begin(ts, span, "coll", kind.collective, kind.group, number - 1)
            if kind.sized and not batched:
                try:
                    begin.bytes, begin.dtype = _size(begin.name, entry)
                except ValueError as error:
                    call = f"collective {number} of {kind.group}"
                    out.skip(1, f"{call} is not compared by size: {error}")
        events.append(begin)
        if finished:
            end_ns, took_ms = entry.time_discovered_completed_ns or ts, entry.duration_ms
            dur_ns = round(took_ms * 1e6) if took_ms is not None and 0 <= took_ms < 1e12 else None
            events.append(End(end_ns if end_ns > ts else ts, span, None, dur_ns))
        else:
            stalled = True
    events.sort(key=attrgetter("ts"))  # Stable, so an end never passes its begin.
    if stalled:
        events.append(Timeout(events[-1].ts))
    return events


def _global_rank(index: int, group: str, groups: dict[str, Sequence[int]]) -> int | None:
    if members := groups.get(group):
        return members[index] if index < len(members) else None
    return index if group == WORLD and index < MAX_WORLD else None


def _size(name: str, entry: _Entry) -> tuple[int | None, str | None]:
    """The bytes and the type of a call's input, if that is one tensor on which all must agree."""
    stated = entry.input_sizes, entry.input_dtypes
    try:
        tensor = msgspec.convert(stated, _OneTensor, strict=False)
    except msgspec.ValidationError:
        match stated:
            case (None | [] | [[*_], [*_], *_], _) | (_, None):
                return None, None
        raise ValueError('input_sizes and input_dtypes must be like [[4, 8]], ["Float"]') from None
    return _comparable(name, math.prod(tensor.shapes[0]), tensor.dtypes[0])


@lru_cache(maxsize=256)
def _comparable(name: str, elements: int, stated_type: str) -> tuple[int | None, str | None]:
    dtype = stated_type.strip().lower()
    if item_bytes(dtype) is None:
        raise ValueError(f"its input_dtypes holds the unknown type {stated_type!r}")
    size = comparable_bytes(name, elements, dtype)
    return size, None if size is None else dtype
