"""Writing the log lines of NCCL and PyTorch by hand, and reading them back."""

from collections import defaultdict
from pathlib import Path

from rankwatch.events import Begin, Cancel
from rankwatch.producers.formats.decoder import Decoder


def info(rank, body, host="node-a"):
    return f"{host}:{100 + rank}:{200 + rank} [{rank}] NCCL INFO {body}\n"


def init(rank, size=4, comm="0xc0", fields="commId 0xabc", index=None, device=None, **where):
    handle = f"comm {comm} rank {rank if index is None else index} nranks {size}"
    place = f"cudaDev {rank if device is None else device} nvmlDev 0 busId 1a000"
    return info(rank, f"ncclCommInitRank {handle} {place} {fields} - Init COMPLETE", **where)


def call(rank, op="AllReduce", count=8, size=4, comm="0xc0", root=0, **where):
    data = f"sendbuff (nil) recvbuff 0x7f00 count {count} datatype 7 op 0 root {root}"
    return info(rank, f"{op}: opCount 0 {data} comm {comm} [nranks={size}] stream 0x5b", **where)


def close(rank, size=4, comm="0xc0"):
    handle = f"comm {comm} rank {rank} nranks {size} cudaDev {rank}"
    return info(rank, f"{handle} busId 1a000 - Destroy COMPLETE")


def warning(text, host="node-a"):
    return f"\n{host}:100:180 [0] transport/net_ib.cc:93 NCCL WARN {text}\n"


def header(rank, clock="11:47:24"):
    return f"[rank{rank}]:[E820 {clock}.069865760 ProcessGroupNCCL.cpp:607] "


def timeout(member, seq=7, op="ALLREDUCE", elements=(64, 64), ran=600_001):
    return (
        f"[Rank {member}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, "
        f"OpType={op}, NumelIn={elements[0]}, NumelOut={elements[1]}, Timeout(ms)={ran - 1}) "
        f"ran for {ran} milliseconds before timing out.\n"
    )


def status(member, seq=7, enqueued=7, group="ID 0 PG GUID 0(default_pg)"):
    return (
        f"[PG {group} Rank {member}]  failure detected by watchdog at work sequence id: {seq} "
        f"PG status: last enqueued work: {enqueued}, last completed work: {seq - 1}\n"
    )


def timed_out(rank, clock="11:47:24", **work):
    lines = timeout(rank, **work), status(rank)
    return "".join(header(rank, clock) + line for line in lines)


class Read:
    """The events of a log, by process in the order of their first events."""

    def __init__(self, text, piece=1 << 20, read_ns=None):
        data = text.encode() if isinstance(text, str) else text
        self.decoder = Decoder(Path("job.log"))
        segments = []
        for at in range(0, len(data), piece):
            segments += self.decoder.feed(data[at : at + piece], read_ns)
        segments += self.decoder.finish()
        self.metas = list({meta.process: meta for meta, _ in segments}.values())
        self.ranked = [meta for meta in self.metas if meta.rank is not None]
        self.events = defaultdict(list)
        for meta, events in segments:
            self.events[meta.process] += events

    def of(self, rank, kind=object):
        processes = (meta.process for meta in self.metas if meta.rank == rank)
        return [e for process in processes for e in self.events[process] if isinstance(e, kind)]

    def calls(self, rank, *fields):
        cancelled = {event.id for event in self.of(rank, Cancel)}
        begins = (begin for begin in self.of(rank, Begin) if begin.id not in cancelled)
        return [tuple(getattr(begin, name) for name in fields) for begin in begins]
