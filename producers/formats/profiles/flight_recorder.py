"""PyTorch's Flight Recorder dumps: the last calls of one rank, and which of them had finished."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from rankwatch.errors import InputError
from rankwatch.events import TRACE_VERSION, UNKNOWN_CALL, Begin, Count, Event, Group, Meta, Timeout
from rankwatch.limits import MAX_GROUPS, MAX_WORLD
from rankwatch.producers.formats.base.bounded import digest
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.profiles import plain_pickle
from rankwatch.producers.formats.profiles.document import Document, JsonDocument
from rankwatch.producers.formats.profiles.operations import collective, comparable_bytes, item_bytes
from rankwatch.producers.formats.profiles.spans import (
    WORLD,
    Span,
    group_name,
    in_time_order,
    members_in,
    rank_in,
)
from rankwatch.ranks import compress

SOURCE = "flight-recorder"
MAX_ENTRIES = 200_000
_MAX_MEMBERS = 8 * MAX_WORLD  # Characters or items, over all groups: a pickle can repeat one list.
_OPENING_BYTES = 4096
_PICKLED_DICT = re.compile(rb"\x80[\x02-\x05](?:\x95.{8})?\}", re.DOTALL)
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d{1,7})")
_LAST_NUMBER = re.compile(r"(?<![\d.])(\d{1,7})(?:\.[a-z]+)*$", re.IGNORECASE)

_Text = Annotated[str, msgspec.Meta(max_length=1024)]
_Shape = Annotated[list[Count], msgspec.Meta(max_length=64)]
_OneTensor = tuple[tuple[_Shape], tuple[_Text]]


class _Entry(msgspec.Struct):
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

    @property
    def operation(self) -> str:
        return self.profiling_name.rpartition(":")[2]

    @property
    def on_host(self) -> bool:
        return self.profiling_name.startswith("gloo:")

    @property
    def group(self) -> str:
        return group_name(*self.process_group or (str(self.pg_id), ""))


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


class _Call(NamedTuple):
    entry: _Entry
    finished: bool
    batched: bool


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
        _emit(plain_pickle.load(bytes(data)), self._out)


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
    entries = list(_entries(dump.entries, out))
    groups = _groups(dump, entries)
    world = max(groups[WORLD]) + 1 if groups.get(WORLD) else None
    spans = list(_spans(_calls(entries, dump), groups, out))
    calls = in_time_order(spans)
    start_ns = calls[0].ts if calls else out.read_ns or 0
    events: list[Event] = [
        Group(start_ns, name, compress(sorted(set(ranks)))) for name, ranks in groups.items()
    ]
    rank = _rank(out, world, groups)
    if rank is not None:
        # Where no members are listed, they are the ranks that show a call. Only a bound on the
        # size is known, so the global rank serves as the index.
        unlisted = sorted({entry.group for entry in entries} - groups.keys())
        if len(unlisted) > MAX_GROUPS:
            out.skip(1, f"over {MAX_GROUPS:,} groups: the rest have no known members")
            del unlisted[MAX_GROUPS:]
        events += [Group(start_ns, name, [], world or MAX_WORLD, rank) for name in unlisted]
    events += calls
    if any(span.end is None for span in spans):
        events.append(Timeout(calls[-1].ts))
    on_nccl = bool(dump.nccl_version or dump.comm_lib_version)
    meta = Meta(
        start_ns,
        TRACE_VERSION,
        rank=rank,
        proc=_identity(dump, entries),
        world=world,
        source=SOURCE,
        gaps=("history",),
        enqueues=not all(entry.on_host for entry in entries) if entries else on_nccl,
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


def _entries(records: list[Any], out: Output) -> Iterator[_Entry]:
    for number, record in enumerate(records, 1):
        try:
            yield msgspec.convert(record, _Entry, strict=False)
        except msgspec.ValidationError as error:
            out.skip(1, f"entry {number}: {error}")


def _identity(dump: _Dump, entries: list[_Entry]) -> str:
    """A dump names no process, so each stands for one of its own."""
    times = [entry.time_created_ns for entry in entries[-1:]]
    counters = sorted(
        (key, s.last_enqueued_collective % 2**63) for key, s in dump.pg_status.items()
    )
    return digest(times, counters)


def _groups(dump: _Dump, entries: list[_Entry]) -> dict[str, Sequence[int]]:
    """The members of each group that the dump states. The default group may have none listed."""
    tables = [config.ranks for config in dump.pg_config.values()]
    if sum(len(ranks) for ranks in tables if isinstance(ranks, str | list | tuple)) > _MAX_MEMBERS:
        raise InputError("the dump's groups have more members than any job")
    used = {entry.group for entry in entries}
    groups: dict[str, Sequence[int]] = {WORLD: ()}
    for name, config in dump.pg_config.items():
        ranks = members_in(config.ranks)
        if name and ranks:
            groups[group_name(name, config.desc)] = ranks
        elif ranks and used <= {WORLD} and ranks == list(range(len(ranks))):
            # gloo files every group under one empty name, so this holds only if there is one.
            groups[WORLD] = groups[WORLD] or ranks
    return groups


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


def _calls(entries: list[_Entry], dump: _Dump) -> Iterator[_Call]:
    """A coalesced batch's entries share their counters, and only the last has a state."""
    batches: dict[tuple[str, int, int], list[_Entry]] = {}
    for entry in entries:
        batches.setdefault((entry.group, entry.number, entry.p2p_seq_id), []).append(entry)
    for entry in entries:
        batch = batches[entry.group, entry.number, entry.p2p_seq_id]
        closed = len(batch) > 1 and batch[-1].operation == "coalesced"
        if not closed:
            yield _Call(entry, _finished(entry, dump), "coalesced" in entry.operation)
        elif entry is batch[0] or _TRANSFER.match(entry.operation):
            yield _Call(entry, _finished(batch[-1], dump), True)


def _finished(entry: _Entry, dump: _Dump) -> bool:
    if entry.state == "completed" or not entry.retired:
        return entry.state == "completed"
    # gloo shows completion only by retiring a call. NCCL also retires the calls that it aborts.
    status = dump.pg_status.get(str(entry.pg_id))
    if entry.on_host or status is None:
        return True
    return status.last_completed_collective == status.last_enqueued_collective or (
        (entry.p2p_seq_id if entry.is_p2p else entry.number) <= status.last_completed_collective
    )


def _spans(calls: Iterator[_Call], groups: dict[str, Sequence[int]], out: Output) -> Iterator[Span]:
    pending: Counter[tuple[str, str, int]] = Counter()
    ts = 0
    for entry, finished, batched in calls:
        ts = max(ts, entry.time_created_ns)  # The record order holds even if the clock was set.
        group = entry.group
        if transfer := _TRANSFER.match(entry.operation):
            begin = Begin(ts, 0, "call", transfer[1])
            peer = _global_rank(int(transfer[2]), group, groups)
            if not finished and peer is not None:
                # NCCL counts a group's transfers together, so only the pending ones can be paired.
                key = group, begin.name, peer
                begin = Begin(ts, 0, "p2p", begin.name, group, pending[key], peer)
                pending[key] += 1
        elif entry.is_p2p or not entry.number or entry.operation.startswith(("send", "recv")):
            begin = Begin(ts, 0, "call", entry.operation[:64])
        else:
            name = collective(entry.operation) or UNKNOWN_CALL
            begin = Begin(ts, 0, "coll", name, group, entry.number - 1)
            if not batched and "sparse" not in entry.operation:
                _add_size(begin, entry, out)
        if not finished:
            yield Span(begin, None)
        else:
            timed = entry.duration_ms is not None and 0 <= entry.duration_ms < 1e12
            dur_ns = round((entry.duration_ms or 0) * 1e6) if timed else None
            yield Span(begin, entry.time_discovered_completed_ns or ts, dur_ns)


def _global_rank(index: int, group: str, groups: dict[str, Sequence[int]]) -> int | None:
    if members := groups.get(group):
        return members[index] if index < len(members) else None
    return index if group == WORLD and index < MAX_WORLD else None


def _add_size(begin: Begin, entry: _Entry, out: Output) -> None:
    try:
        tensor = _only_tensor(entry)
    except ValueError as error:
        out.skip(1, f"collective {entry.number} of {entry.group} is not compared by size: {error}")
        return
    if tensor:
        elements, dtype = tensor
        begin.bytes = comparable_bytes(begin.name, elements, dtype)
        begin.dtype = None if begin.bytes is None else dtype


def _only_tensor(entry: _Entry) -> tuple[int, str] | None:
    """Its number of elements and its type. None if the call states no tensor, or several."""
    stated = entry.input_sizes, entry.input_dtypes
    match stated:
        case (None | [] | [[*_], [*_], *_], _) | (_, None):
            return None
    try:
        (shape,), (dtype,) = msgspec.convert(stated, _OneTensor, strict=False)
    except msgspec.ValidationError:
        raise ValueError('input_sizes and input_dtypes must be like [[4, 8]], ["Float"]') from None
    if item_bytes(dtype.strip()) is None:
        raise ValueError(f"its input_dtypes holds the unknown type {dtype!r}")
    return math.prod(shape), dtype.strip().lower()
