"""What GPUs and network adapters say: evidence for a hang, or a hang in a job without traces."""

from collections.abc import Iterable
from statistics import fmean

import msgspec

from rankwatch.events import Gauge, Note
from rankwatch.known_errors import recognise
from rankwatch.lifecycle import Cause, Kind
from rankwatch.log_notes import TRANSFER
from rankwatch.rules import Rules
from rankwatch.streams.detect.attempt.view import Condition, View
from rankwatch.streams.detect.base.finding import (
    NOT_MINE,
    Answer,
    Finding,
    name_hosts,
)
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.units import SECOND, counted, duration, to_ns

_FRESH_NS = 120 * SECOND
_NETWORK_ADVICE = "Check the adapters, cables and switch ports of {}. Drain it if the errors go on."


class Hardware(msgspec.Struct):
    """It reads the processes without a rank, of all the job's sources."""

    is_active: bool = False
    was_active: bool = False
    idle_since_ns: int | None = None

    def observe(self, views: Iterable[View], now_ns: int, rules: Rules) -> None:
        """A missing reading is unknown, not zero, so it restarts the count."""
        readings = [gauge.value for _, gauge in _gauges(views, "tensor_active")]
        idle = bool(readings) and fmean(readings) <= rules.gpu_idle_level
        self.is_active = bool(readings) and not idle
        self.was_active |= self.is_active
        self.idle_since_ns = (self.idle_since_ns or now_ns) if idle and self.was_active else None

    def find(self, views: list[View], now_ns: int, rules: Rules) -> Answer:
        """A hang that the hardware alone shows."""
        proofs = [view.proof_ns for view in views if view.proof_ns is not None]
        if proofs and (_notes(views, "network") or _notes(views, TRANSFER)):
            finding = _hang(
                Cause.ALL_ENTERED, max(proofs), 0, "A network transfer failed for good."
            )
            self.explain(finding, views, now_ns)
            return finding
        if any(view.ranks for view in views):
            return NOT_MINE
        stuck = [gauge.value for _, gauge in _gauges(views, "kernel_hang")]
        if stuck and all(stuck):
            summary = f"xpu_timer reports a hung kernel on all {counted(len(stuck), 'GPU')}."
            return _hang(Cause.ALL_ENTERED, 0, len(stuck), summary)
        idle_ns = now_ns - (self.idle_since_ns or now_ns)
        if idle_ns < to_ns(rules.gpu_idle_s):
            return NOT_MINE
        gpus = len(_gauges(views, "tensor_active"))
        summary = f"The tensor cores of {counted(gpus, 'GPU')} have idled for {duration(idle_ns)}."
        return _hang(Cause.GPU_IDLE, idle_ns, gpus, summary)

    def explain(self, finding: Finding, views: list[View], now_ns: int) -> None:
        """Add what the hardware says to a hang. It decides only where no rank is named."""
        if self.idle_since_ns is not None:
            idle_ns = now_ns - self.idle_since_ns
            finding.evidence.append(f"Tensor cores have been idle for {duration(idle_ns)}.")
        if hung := [rank.node for rank, gauge in _gauges(views, "kernel_hang") if gauge.value]:
            finding.evidence.append(f"xpu_timer reports hung kernels on {name_hosts(hung)}.")
        faults, failed = _notes(views, "network"), _notes(views, TRANSFER)
        messages = {rank.node: note.text for rank, note in _notes(views, "error") + failed + faults}
        finding.evidence += [
            f"{host} logged: {text}" for host, text in sorted(messages.items())[:3]
        ]
        if finding.cause not in (Cause.ALL_ENTERED, Cause.TIMED_OUT, Cause.PEER_LOST):
            return
        if failed and not faults:
            _blame_the_path(finding, failed)
        sends = _stuck_sends(views, finding.age_ns)
        if sends:
            finding.evidence.append(f"Sends from {name_hosts(sends)} have not completed.")
        # Every send towards a dead adapter is stuck too, so those name a host only if it is alone.
        hosts = sorted({rank.node for rank, _ in faults} or (sends if len(sends) == 1 else ()))
        if faults or sends:
            finding.hosts, finding.place = hosts, None
            if finding.kind is Kind.HANG:
                finding.cause, finding.error = Cause.NETWORK, None
        if hosts:
            finding.summary += f" The network of {name_hosts(hosts)} is the suspect."
            finding.advice = _NETWORK_ADVICE.format(name_hosts(hosts))


def _blame_the_path(finding: Finding, failed: list[tuple[Rank, Note]]) -> None:
    """A failed transfer has two ends and a switch between them, so no host is named."""
    known = [found for _, note in failed if (found := recognise(note.text))]
    if not known:
        return
    peers = name_hosts(peer for found in known if (peer := found.field("peer")))
    hosts = name_hosts(rank.node for rank, _ in failed)
    finding.summary += f" {hosts} logged {known[0].error.meaning}"
    finding.summary += f" with {peers}." if peers else "."
    finding.error, finding.advice, finding.place = known[0].error, known[0].error.advice, None
    if finding.kind is Kind.HANG:
        finding.cause = Cause.NETWORK


def _hang(cause: Cause, age_ns: int, gpus: int, summary: str) -> Finding:
    return Finding(
        kind=Kind.HANG,
        cause=cause,
        severity="warning",
        age_ns=age_ns,
        gpu_seconds_lost=gpus * age_ns / SECOND,
        summary=summary,
        evidence=["No trace shows the ranks' calls, so no rank can be named."],
        advice="See whether the job still runs. Under `rankwatch run`, the rank would be named.",
    )


def _hosts(views: Iterable[View]) -> list[Rank]:
    unseen = (Condition.SILENT, Condition.BEHIND, Condition.LEAVING, Condition.VANISHED)
    return [
        rank
        for view in views
        for rank in view.attempt.unranked.values()
        if view.condition_of(rank) not in unseen
    ]


def _gauges(views: Iterable[View], name: str) -> list[tuple[Rank, Gauge]]:
    return [
        (rank, gauge)
        for rank in _hosts(views)
        for gauge in rank.window.gauges
        if gauge.name == name and rank.window.now_ns - gauge.ts <= _FRESH_NS
    ]


def _notes(views: list[View], kind: str) -> list[tuple[Rank, Note]]:
    """Recent messages. Old ones count only beside a timeout, which comes minutes later."""
    proven = any(view.proof_ns is not None for view in views)
    return [
        (rank, note)
        for rank in _hosts(views)
        for note in rank.window.notes
        if note.kind == kind and (proven or rank.window.now_ns - note.ts <= 5 * _FRESH_NS)
    ]


def _stuck_sends(views: list[View], age_ns: int) -> set[str]:
    """Hosts with a send as old as the hang. An open receive only waits for its peer."""
    return {
        rank.node
        for rank in _hosts(views)
        for begin in rank.window.stuck_transfers
        if begin.name.startswith("send")
        and age_ns / 2 <= rank.window.now_ns - begin.ts <= 2 * age_ns
    }
