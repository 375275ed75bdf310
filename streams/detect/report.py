"""Describes a job and its ranks for people and for the API."""

import heapq

from rankwatch.incidents import SEVERITIES, Incident
from rankwatch.limits import MAX_OPERATIONS, MAX_PROBLEMS
from rankwatch.rules import Rules
from rankwatch.status import JobReport, JobStatus, Operation, RankStatus, Source, Transfers
from rankwatch.streams.detect.attempt.pipeline_health import Signal
from rankwatch.streams.detect.attempt.view import Scene, Sight
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.job import Job
from rankwatch.streams.detect.stuck.wait_graph import describe
from rankwatch.units import SECOND, counted, duration

_NOTABLE_QUIET_NS = 2 * SECOND
_MOST_PODS = 16
_NO_RANKS_ADVICE = (
    "If training has begun, check that it keeps the pod's PYTHONPATH and RANKWATCH_TRACE_DIR, "
    "and read the sidecar's log."
)
_UNOBSERVED = {
    Sight.SILENT: "its producer is silent",
    Sight.BEHIND: "its producer is catching up",
    Sight.OFF: "tracing is off",
}


def report(job: Job, rules: Rules, now_ns: int, signal: Signal | None) -> JobReport:
    main = job.main
    attempt = main.attempt
    scene = Scene(attempt, rules, now_ns, signal, final=False)
    processes = list(attempt.processes())
    everywhere = [rank for s in job.sources.lineages.values() for rank in s.attempt.processes()]
    incidents = job.cases.incidents
    current = [i for i in incidents if i.is_open and i.attempt == job.attempt]
    steps = [rank.window.step for rank in processes if rank.window.step is not None]
    status = JobStatus(
        job=job.cases.job,
        attempt=job.attempt,
        state=job.state,
        world=max(lineage.attempt.size for lineage in job.sources.lineages.values()),
        ranks_seen=len(attempt.ranks) or len(processes),
        spans=main.spans,
        open_spans=sum(rank.window.open_spans for rank in processes),
        skipped_lines=sum(skips.lines for skips in job.skips.values()),
        incidents=incidents,
        namespace=next((rank.origin.namespace for rank in processes), None),
        step=min(steps, default=None),
        step_ns=None if "times" in attempt.gaps else attempt.pace.step_ns,
        stall_ns=scene.stall_ns(),
        lost_records=sum(rank.window.lost for rank in everywhere),
        dropped_records=sum(rank.window.dropped for rank in everywhere) + attempt.groups.dropped,
        uncompared_calls=attempt.groups.uncompared,
        problems=[line for skips in job.skips.values() for line in skips.problems][:MAX_PROBLEMS],
        operations=_operations(processes),
        transfers=_transfers(everywhere),
        sources=[
            Source(name, len(lineage.attempt.ranks), sorted(lineage.attempt.cannot))
            for name, lineage in sorted(job.sources.lineages.items())
            if not job.sources.only_pods
        ],
        pods_without_ranks=heapq.nsmallest(_MOST_PODS, job.sources.pods),
        pods_without_ranks_count=len(job.sources.pods),
        updated_ns=now_ns,
    )
    status.summary = _summary(status, judged=bool(attempt.ranks))
    culprits = {number for i in current if i.severity != "info" for number in i.culprits}
    waiting = {number for incident in current for number in incident.waiting}
    shown = attempt.ranks.values() or processes
    ranks = [_rank_status(rank, scene, culprits, waiting) for rank in shown]
    ranks.sort(key=lambda rank: (rank.rank is None, rank.rank or 0))
    return JobReport(status, ranks)


def _summary(status: JobStatus, judged: bool) -> str:
    def weight(incident: Incident) -> tuple[bool, int, int]:
        return incident.is_open, SEVERITIES.index(incident.severity), incident.detected_ns

    worst = max((i for i in status.incidents if i.severity != "info"), key=weight, default=None)
    if worst and worst.is_open:
        return worst.summary
    ranks = counted(status.ranks_seen, "rank")
    if not judged and status.pods_without_ranks:
        return _without_ranks(status)
    if not status.sources:
        return "No rank was seen under this name: its pods have ended, or their traces name a job."
    if not judged:
        return "No fault found, but the input names no ranks, so none could be compared."
    pace = f", {duration(status.step_ns)} a step" if status.step_ns else ""
    now = {
        "starting": f"Still starting: {status.ranks_seen:,} of {status.world:,} ranks seen.",
        "finished": f"Finished: {ranks}{pace}.",
        "stopped": "Stopped on request.",
        "failed": "A rank failed after the others had finished.",
    }.get(status.state, f"Running: {ranks}{pace}.")
    if status.state == "starting" and status.pods_without_ranks and not worst:
        return f"{now} {_without_ranks(status)}"
    if worst:
        return f"{now} Earlier: {worst.summary}"
    if status.state == "starting" or status.ranks_seen < status.world:
        seen = f"{status.ranks_seen:,} of {counted(status.world, 'rank')} seen"
        early = ", and start-up is not over" if status.state == "starting" else ""
        return f"No fault found in the little that could be judged: {seen}{early}."
    return f"{now} No fault found."


def _without_ranks(status: JobStatus) -> str:
    pods = counted(status.pods_without_ranks_count, "pod")
    return f"No ranks yet from {pods}. {_NO_RANKS_ADVICE}"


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


def _rank_status(rank: Rank, scene: Scene, culprits: set[int], waiting: set[int]) -> RankStatus:
    window, mark = rank.window, rank.mark
    number = window.meta.rank
    sight = scene.look(rank) if number is None else scene.sight(number)
    if number in culprits:
        state = "culprit"
    elif sight is Sight.ALIVE:
        running = "running" if scene.attempt.is_under_way else "starting"
        state = "waiting" if number in waiting else running
    else:
        ended = {Sight.FAILED: "failed", Sight.EXITED: "exited", Sight.LEAVING: "exited"}
        state = ended.get(sight, "unobserved")
    device = window.meta.device
    return RankStatus(
        rank=number,
        host=rank.node,
        pod=rank.origin.pod,
        device=None if device is None else str(device),
        state=state,
        doing=_doing(rank, sight, scene.wait_is_stated),
        step=window.step,
        own_ns=mark.own_ns if mark else None,
        wait_ns=mark.wait_ns if mark else None,
        excess=None if rank.excess is None else round(rank.excess, 3),
        spans=window.spans,
    )


def _doing(rank: Rank, sight: Sight, timed: bool) -> str:
    window = rank.window
    if sight is Sight.ALIVE:
        if window.quiet_ns < _NOTABLE_QUIET_NS or window.meta.rank is None:
            return ""
        where = f"phase {rank.phase.name}" if rank.phase else "no call"
        if call := next((call for call in window.calls if not call.passed), None):
            where = describe(window.lanes[call.lane], call.begin.name, call.begin.seq or 0)
        where = rank.opaque.name if rank.opaque else where
        return f"{where} for {duration(window.quiet_ns)}" if timed else where
    if sight is Sight.UNRESPONSIVE:
        return f"no heartbeat for {duration(window.now_ns - window.last_ns)}"
    if window.exit is not None and (rank.signal or window.exit.code):
        return rank.signal or f"exit code {window.exit.code}"
    return _UNOBSERVED.get(sight, "")
