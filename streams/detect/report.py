"""Describes a job and its ranks for people and for the API."""

import heapq

from rankwatch.limits import MAX_OPERATIONS, MAX_PROBLEMS
from rankwatch.rules import Rules
from rankwatch.status import JobReport, JobStatus, Operation, RankStatus, Source, Transfers
from rankwatch.streams.detect.attempt.pipeline_health import PipelineHealth
from rankwatch.streams.detect.attempt.view import Condition, View
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.job import Job
from rankwatch.streams.detect.stuck.wait_graph import describe
from rankwatch.streams.detect.summary import summarise
from rankwatch.units import SECOND, duration

_NOTABLE_QUIET_NS = 2 * SECOND
_MOST_PODS = 16
_ENDED = {
    Condition.FAILED: "failed",
    Condition.VANISHED: "failed",
    Condition.EXITED: "exited",
    Condition.LEAVING: "exited",
}
_UNOBSERVED = {
    Condition.VANISHED: "no exit record",
    Condition.SILENT: "its producer is silent",
    Condition.BEHIND: "its producer is catching up",
    Condition.OFF: "tracing is off",
}


def report(job: Job, rules: Rules, now_ns: int, health: PipelineHealth | None) -> JobReport:
    main = job.main
    attempt = main.attempt
    attempt.ranks.settle()
    view = View(attempt, rules, now_ns, health)
    processes = list(attempt.processes())
    everywhere = [rank for s in job.sources.by_name.values() for rank in s.attempt.processes()]
    incidents = job.cases.incidents
    current = [i for i in incidents if i.is_open and i.attempt == job.attempt]
    steps = [rank.window.step for rank in processes if rank.window.step is not None]
    status = JobStatus(
        job=job.cases.job,
        attempt=job.attempt,
        state=job.state,
        world=max(source.attempt.size for source in job.sources.by_name.values()),
        ranks_seen=len(attempt.ranks) or len(processes),
        spans=main.spans,
        open_spans=sum(rank.window.open_spans for rank in processes),
        skipped_lines=sum(skips.lines for skips in job.skips.values()),
        incidents=incidents,
        namespace=next((rank.origin.namespace for rank in processes), None),
        step=min(steps, default=None),
        step_ns=None if "times" in attempt.gaps else attempt.pace.step_ns,
        stall_ns=view.stall_ns(),
        lost_records=sum(rank.window.lost for rank in everywhere),
        dropped_records=sum(rank.window.dropped for rank in everywhere) + attempt.groups.dropped,
        uncompared_calls=attempt.groups.uncompared,
        problems=[line for skips in job.skips.values() for line in skips.problems][:MAX_PROBLEMS],
        operations=_operations(processes),
        transfers=_transfers(everywhere),
        sources=[
            Source(name, len(source.attempt.ranks), sorted(map(str, source.attempt.cannot)))
            for name, source in sorted(job.sources.by_name.items())
            if not job.sources.only_pods
        ],
        pods_without_ranks=heapq.nsmallest(_MOST_PODS, job.sources.pods),
        pods_without_ranks_count=len(job.sources.pods),
        catching_up=job.catching_up,
        judge_errors=job.errors,
        updated_ns=now_ns,
    )
    status.summary = summarise(status, job, view)
    culprits = {number for i in current if i.severity != "info" for number in i.culprits}
    waiting = {number for incident in current for number in incident.waiting}
    shown = view.ranks.values() or processes
    ranks = [_rank_status(rank, view, culprits, waiting) for rank in shown]
    ranks.sort(key=lambda rank: (rank.rank is None, rank.rank or 0))
    return JobReport(status, ranks)


def _operations(processes: list[Rank]) -> list[Operation]:
    totals: dict[str, Operation] = {}
    for rank in processes:
        for name, (count, total_ns, longest_ns) in rank.window.operations.items():
            operation = totals.get(name) or totals.setdefault(name, Operation(name, 0, 0, 0))
            operation.count += count
            operation.total_ns += total_ns
            operation.longest_ns = max(operation.longest_ns, longest_ns)
    operations = sorted(totals.values(), key=lambda operation: -operation.total_ns)
    for operation in operations:
        operation.total_ns = min(operation.total_ns, 2**63 - 1)
    return operations[:MAX_OPERATIONS]


def _transfers(processes: list[Rank]) -> list[Transfers]:
    totals: dict[tuple[str, str], Transfers] = {}
    for rank in processes:
        for name, (count, total_ns, longest_ns) in rank.window.transfers.items():
            link = totals.setdefault((rank.node, name), Transfers(rank.node, name, 0, 0, 0))
            link.count += count
            link.total_ns = min(link.total_ns + total_ns, 2**63 - 1)
            link.longest_ns = max(link.longest_ns, longest_ns)
    return sorted(totals.values(), key=lambda link: -link.total_ns / link.count)[:MAX_OPERATIONS]


def _rank_status(rank: Rank, view: View, culprits: set[int], waiting: set[int]) -> RankStatus:
    window, mark = rank.window, rank.mark
    number = window.meta.rank
    condition = view.condition_of(rank) if number is None else view.condition(number)
    if number in culprits:
        state = "culprit"
    elif condition is Condition.ALIVE and view.over_for_ns is None:
        running = "running" if view.attempt.is_under_way else "starting"
        state = "waiting" if number in waiting else running
    else:
        state = _ENDED.get(condition, "unobserved")
    device = window.meta.device
    return RankStatus(
        rank=number,
        host=rank.node,
        pod=rank.origin.pod,
        device=None if device is None else str(device),
        state=state,
        doing=_doing(rank, condition, view.wait_is_stated),
        step=window.step,
        own_ns=mark.own_ns if mark else None,
        wait_ns=mark.wait_ns if mark else None,
        excess=None if rank.excess is None else round(rank.excess, 3),
        spans=window.spans,
    )


def _doing(rank: Rank, condition: Condition, timed: bool) -> str:
    window = rank.window
    if condition is Condition.ALIVE:
        if window.quiet_ns < _NOTABLE_QUIET_NS or window.meta.rank is None:
            return ""
        where = f"phase {rank.phase.name}" if rank.phase else "no call"
        if call := next((call for call in window.calls if not call.passed), None):
            where = describe(window.lanes[call.lane], call.begin.name, call.begin.seq or 0)
        where = rank.opaque.name if rank.opaque else where
        return f"{where} for {duration(window.quiet_ns)}" if timed else where
    if condition is Condition.UNRESPONSIVE:
        return f"no heartbeat for {duration(window.now_ns - window.last_ns)}"
    if window.exit is not None and (rank.signal or window.exit.code):
        return rank.signal or f"exit code {window.exit.code}"
    return _UNOBSERVED.get(condition, "")
