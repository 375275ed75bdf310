"""Finds the lines of NCCL and RCCL, and the process and communicator that each belongs to."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwatch.limits import MAX_GROUPS, MAX_WORLD
from rankwatch.producers.formats.base.bounded import digest, keep
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.base.terminal import RAY_MARK, RAY_MERGED
from rankwatch.producers.formats.logs.nccl_calls import CALL, begin_of
from rankwatch.producers.formats.logs.nccl_ranks import Communicator, Rank
from rankwatch.producers.formats.logs.nccl_warnings import Warnings
from rankwatch.producers.formats.logs.prefixes import Stamps, rank_in, time_in

_HEAD = re.compile(
    r":(\d{1,10}):\d{1,10} \[-?\d{1,5}\] (?:\S{1,300}:\d+ (?:\(.{0,200}?\) )?)?NCCL (INFO|WARN) "
)
_HOST_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."
_MAX_HOST_CHARS = 253
_HANDLE = r"comm (?P<comm>0x[0-9a-f]{1,16}) rank (?P<index>\d{1,7}) nranks (?P<size>\d{1,7}) "
_LIFE = re.compile(
    _HANDLE + r"cudaDev (?P<device>\d{1,5}) (?P<rest>.{0,400}?)"
    r"- (?P<what>Init|Destroy|Abort) (?P<stage>START|COMPLETE)"
)
_ID = re.compile(r"commId (0x[0-9a-f]{1,16})")
_SPLIT = re.compile(r"parent (0x[0-9a-f]+) (?:(?:split|child)Count (\d+) )?(?:color (-?\d+))?")
_CALL_END = re.compile(r"comm (0x[0-9a-f]{1,16}) \[nranks=")
_FIRST_LINE = ("Bootstrap : Using", "Bootstrap: Using")
_TORN = "a call line is torn, so later calls cannot be counted: set NCCL_DEBUG_FILE"
_MAX_NAMES = 16 * MAX_GROUPS


def recognises(text: str) -> bool:
    return _HEAD.search(text) is not None


class _Record(NamedTuple):
    number: int
    prefix: str
    host: str
    """Perhaps with the end of another program's unfinished line in front."""
    pid: int
    body: str


@dataclass(slots=True)
class _Communicators:
    """The communicators of one process."""

    host: str
    handles: dict[str, Communicator] = field(default_factory=dict)
    """By pointer."""
    repeats: dict[tuple[str, int], int] = field(default_factory=dict)
    """How often it has had each index in a communicator of each identity."""

    @property
    def ranks(self) -> list[Rank]:
        return list(dict.fromkeys(comm.owner for comm in self.handles.values()))


class NcclLog:
    def __init__(self, out: Output) -> None:
        self.told = False
        """It has read a call or a warning."""
        self._out = out
        self._stamps = Stamps(out)
        self._warnings = Warnings(out, self._stamps)
        self._processes: dict[int, dict[str, _Communicators]] = {}
        """By pid and host: in containers, the processes of all hosts have the same pids."""
        self._info_is_timed = True
        self._merged = False

    def read(self, number: int, text: str) -> None:
        heads = list(_HEAD.finditer(text)) if "NCCL " in text else []
        if "[nranks=" in text:
            self._find_torn_call(number, text[: heads[0].start()] if heads else text)
        start = 0
        for at, head in enumerate(heads, 1):
            before = text[start : head.start()]
            prefix = before.rstrip(_HOST_CHARACTERS)
            host = before[len(prefix) :][-_MAX_HOST_CHARS:]
            start = head.end()
            body = text[start : heads[at].start() if at < len(heads) else None]
            record = _Record(number, prefix, host or "unknown", int(head[1]), body)
            if head[2] == "WARN":
                self._warn(record)
            else:
                self._inform(record)

    def _warn(self, record: _Record) -> None:
        process = self._process(record)
        # By default only warnings are dated, and the calls of a host must be on the same clock.
        time_ns = time_in(record.prefix) if self._info_is_timed else None
        self._warnings.read(process.host, record.pid, record.body, time_ns)
        self.told = True

    def _inform(self, record: _Record) -> None:
        body = record.body
        if ": opCount " in body[:80] and not body.startswith("comm "):
            self._call(record)
        elif life := _LIFE.search(body):
            self._info_is_timed = time_in(record.prefix) is not None
            self._live(record, life)
        elif body.startswith(_FIRST_LINE):
            # A restarted container has the pid of the one before.
            self._processes.get(record.pid, {}).pop(record.host, None)
            self._info_is_timed = time_in(record.prefix) is not None
        elif "Init COMPLETE" in body:
            self._out.skip(record.number, "a damaged Init line")

    def _process(self, record: _Record, pointer: str | None = None) -> _Communicators:
        hosts = self._processes.get(record.pid) or keep(self._processes, record.pid, {})
        if process := hosts.get(record.host):
            return process
        for host, process in hosts.items():
            glued = record.host.endswith(host)
            if pointer in process.handles and (glued or host.endswith(record.host)):
                return process
            if glued and record.prefix and pointer is None:
                return process
        return keep(hosts, record.host, _Communicators(record.host))

    def _call(self, record: _Record) -> None:
        call = CALL.match(record.body)
        if RAY_MARK in record.body:
            self._out.skip(record.number, RAY_MERGED)
            self._stop_counting()
        elif call is None:
            self._out.skip(record.number, _TORN)
            for rank in self._process(record).ranks:
                rank.lose_count(_TORN)
        elif call["size"] != "1" and not self._merged:
            self._enqueue(record, call)

    def _enqueue(self, record: _Record, call: re.Match[str]) -> None:
        comm = self._process(record, call["comm"]).handles.get(call["comm"])
        begin = begin_of(call)
        if comm is None or comm.size != int(call["size"]):
            self._out.skip(
                record.number,
                f"communicator {call['comm']} has no Init line: give the log from its start, "
                "with NCCL_DEBUG_SUBSYS=INIT,COLL",
            )
        elif begin.peer is not None and not 0 <= begin.peer < comm.size:
            self._out.skip(record.number, f"peer {begin.peer} is outside its communicator")
        elif begin.peer != comm.index:
            comm.owner.call(comm, begin, time_in(record.prefix) if record.prefix else None)
            self.told = True

    def _all_processes(self) -> list[_Communicators]:
        return [process for hosts in self._processes.values() for process in hosts.values()]

    def _stop_counting(self) -> None:
        if not self._merged:
            self._merged = True
            for process in self._all_processes():
                for rank in process.ranks:
                    rank.lose_count(RAY_MERGED)

    def _find_torn_call(self, number: int, text: str) -> None:
        """Looks for the end of a call line in text without a host and pid."""
        if end := _CALL_END.search(text):
            self._out.skip(number, _TORN)
            for process in self._all_processes():
                if comm := process.handles.get(end[1]):
                    comm.owner.lose_count(_TORN)

    def _live(self, record: _Record, life: re.Match[str]) -> None:
        opens = life["what"] == "Init"
        process = self._process(record, None if opens else life["comm"])
        if life["stage"] == "START" or life["size"] == "1":
            return
        # A pointer that is used again has been closed, whether that was logged or not.
        closed = process.handles.get(life["comm"])
        if opens:
            self._open(record, process, life)
        if closed:
            closed.owner.leave(closed, time_in(record.prefix))
            if process.handles.get(life["comm"]) is closed:
                del process.handles[life["comm"]]

    def _open(self, record: _Record, process: _Communicators, life: re.Match[str]) -> None:
        index, size, device = int(life["index"]), int(life["size"]), int(life["device"])
        identity = _identity(life["rest"], size, process)
        if identity is None or not index < size <= MAX_WORLD:
            self._out.skip(record.number, "an Init line without a usable rank, commId or parent")
            return
        if len(process.handles) >= MAX_GROUPS and life["comm"] not in process.handles:
            self._out.skip(record.number, f"a process has over {MAX_GROUPS:,} communicators")
            return
        repeat = process.repeats.get((identity, index), 0)
        keep(process.repeats, (identity, index), repeat + 1, _MAX_NAMES)
        name = f"{identity}-{repeat}" if repeat else identity
        rank = _owner(process.ranks, name, device) or Rank(
            self._out, self._stamps, process.host, record.pid, device
        )
        comm = process.handles[life["comm"]] = Communicator(name, index, size, rank)
        rank.join(comm, rank_in(record.prefix), time_in(record.prefix))


def _identity(fields: str, size: int, process: _Communicators) -> str | None:
    """What all members call a communicator. Many versions give a split no id of its own."""
    if found := _ID.search(fields):
        return found[1]
    split = _SPLIT.search(fields)
    if split and (parent := process.handles.get(split[1])):
        return f"split-{digest(parent.name, split[2], split[3], size)}"
    return None


def _owner(ranks: list[Rank], name: str, device: int) -> Rank | None:
    """A process is one rank, until it joins one communicator twice: then it is one per device."""
    free = [rank for rank in ranks if all(comm.name != name for comm in rank.communicators)]
    on_device = (rank for rank in free if rank.device == device)
    return next(on_device, free[0] if free and len(ranks) == 1 else None)
