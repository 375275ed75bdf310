"""The JSON form, which NCCL has from 2.28.7. It lists every rank of every communicator."""

import re
from datetime import datetime, timezone
from typing import Annotated

import msgspec

from rankwatch.events import Count, Int64, Name
from rankwatch.producers.formats.ras.answer import (
    MAX_HOST_CHARS,
    MAX_RANKS,
    Answer,
    Communicator,
    Gpu,
    Member,
)
from rankwatch.text import printable
from rankwatch.units import SECOND

_MISSING_COMMA = re.compile(r'(?<=\d)(?=\s+"status":)')
"""NCCL 2.28.9 leaves it out in each missing rank."""
_IN_PROGRESS = 7
_ERRORS = {
    1: "Unhandled CUDA error",
    2: "System error",
    3: "Internal error",
    4: "Invalid argument",
    5: "Invalid usage",
    6: "Remote process error",
}
"""By `ncclResult_t`, in the words of the text form."""


class _Status(msgspec.Struct, gc=False):
    init_state: int = 0
    async_error: int = 0
    finalize_called: bool = False
    destroy_flag: bool = False
    abort_flag: bool = False
    unresponsive: bool = False
    considered_dead: bool = False


class _Rank(msgspec.Struct, gc=False):
    rank: Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
    status: _Status
    host: Name = ""
    pid: Int64 = 0
    nvml_dev: Int64 = 0
    collective_counts: dict[Name, Count] = {}

    def member(self) -> Member:
        known = self.host and self.pid > 0
        host = printable(self.host)[:MAX_HOST_CHARS]
        return Member(self.rank, Gpu(host, self.pid, self.nvml_dev) if known else None)


class _Communicator(msgspec.Struct, gc=False):
    hash: Name
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
    ranks: list[_Rank]
    missing_ranks: list[_Rank] = []


class _Document(msgspec.Struct, gc=False):
    communicators: list[_Communicator]
    timestamp: str = ""


def parse(document: str) -> Answer:
    """Raises ValueError with the reason."""
    try:
        found = msgspec.json.decode(_MISSING_COMMA.sub(",", document), type=_Document)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"an answer of RAS cannot be read: {error}") from None
    communicators = [_communicator(each) for each in found.communicators]
    gpus = {member.gpu for each in communicators for member in each.members if member.gpu}
    if len(gpus) > MAX_RANKS:
        raise ValueError(f"an answer of RAS has over {MAX_RANKS:,} ranks")
    size = max([len(gpus), *(each.size for each in communicators)])
    return Answer(communicators, size, ts=_time(found.timestamp))


def _communicator(found: _Communicator) -> Communicator:
    digits = printable(found.hash).removeprefix("0x")[:16].zfill(16)  # As in NCCL's log.
    communicator = Communicator(digits, found.size)
    for rank in found.ranks:
        member, status = rank.member(), rank.status
        member.counts = {op: count for op, count in rank.collective_counts.items() if count}
        code = next(
            (c for c in (status.async_error, status.init_state) if c != _IN_PROGRESS and c), 0
        )
        member.error = _ERRORS.get(code, f"Error {code}") if code else None
        communicator.closing |= status.finalize_called or status.destroy_flag or status.abort_flag
        communicator.members.append(member)
    for rank in found.missing_ranks:
        member, status = rank.member(), rank.status
        if status.considered_dead or status.unresponsive:
            member.absent = "dead" if status.considered_dead else "silent"
            communicator.members.append(member)
        else:
            communicator.closing = True  # Its process answers, and has let go of the communicator.
    if any(rank.rank >= found.size for rank in (*found.ranks, *found.missing_ranks)):
        raise ValueError(f"communicator {digits} has a rank outside its size of {found.size}")
    return communicator


def _time(text: str) -> int | None:
    try:
        moment = datetime.strptime(text, "%Y-%m-%d %H:%M:%S").replace(tzinfo=timezone.utc)
    except ValueError:
        return None
    ns = int(moment.timestamp()) * SECOND
    return ns if 0 < ns < 2**62 else None
