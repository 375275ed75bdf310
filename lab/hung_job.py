"""The report of a hung job, for tests of what shows reports to people."""

from msgspec.structs import replace

from rankwatch.incidents import Incident, Wait
from rankwatch.status import JobReport, JobStatus, Operation, RankStatus
from rankwatch.units import SECOND

HANG = Incident(
    id="1",
    job="llama",
    attempt=0,
    kind="hang",
    severity="warning",
    culprits=[3],
    hosts=["node-1"],
    started_ns=0,
    detected_ns=5 * SECOND,
    gpu_seconds_lost=41.6,
    summary="Rank 3 on node-1 never entered all_reduce #137 of group world; 3 ranks have waited.",
    evidence=["Rank 3 is alive and has been in phase data for 5.3 s; it usually takes 4 ms."],
    advice="Look at its data loader.",
    chain=[Wait([0, 1, 2], "all_reduce #137", [3])],
)
RESOLVED = replace(HANG, resolved_ns=9 * SECOND, outcome="recovered")


def report(world=4, host="node-1", **fields):
    status = JobStatus(
        job="llama",
        attempt=0,
        state="hung",
        world=world,
        ranks_seen=world,
        spans=5120,
        open_spans=3,
        skipped_lines=0,
        incidents=[HANG],
        summary=HANG.summary,
        operations=[Operation("all_reduce", 4, 100_000, 40_000)],
    )
    ranks = [
        RankStatus(
            rank=rank,
            host=host,
            state="culprit" if rank == world - 1 else "waiting",
            doing="all_reduce #137 of group world for 5.2 s",
            step=137,
            own_ns=140_000_000,
            wait_ns=4_000_000,
            excess=-0.001,
        )
        for rank in range(world)
    ]
    return JobReport(replace(status, **fields), ranks)
