"""Incidents and reports for the sinks' tests."""

import asyncio
import inspect

from rankwatch.incidents import Action, Change, Incident
from rankwatch.sinks.redis.ledger import Record, action_id
from rankwatch.status import JobReport, JobStatus, RankStatus
from rankwatch.tasks import timeout


def change(event="open", revision=1, announce=True, **fields):
    usual = {
        "id": "i-1",
        "job": "llama-70b",
        "attempt": 0,
        "kind": "hang",
        "severity": "warning",
        "culprits": [3],
        "hosts": ["node-1"],
        "started_ns": 10**9,
        "detected_ns": 6 * 10**9,
        "summary": "Rank 3 on node-1 never entered all_reduce #137.",
    }
    return Change(event, Incident(**usual | fields), revision, announce)


def report(job="llama-70b", state="running", world=4, spans=0):
    status = JobStatus(
        job=job,
        attempt=0,
        state=state,
        world=world,
        ranks_seen=world,
        spans=spans,
        open_spans=0,
        skipped_lines=0,
    )
    ranks = [RankStatus(rank=r, host=f"node-{r // 8}", state="running") for r in range(world)]
    return JobReport(status, ranks)


async def marked(ledger, incident, target):
    """Records that a node was cordoned, or that the breaker refused it."""
    names = {"job": incident.job, "incident": incident.id, "target": target}
    name = action_id(incident, "cordon", target, False)
    action = Action(id=name, kind="cordon", state="begun", at_ns=incident.detected_ns, **names)
    record = await ledger.admit(Record(action, incident, 1), "node")
    return await ledger.move(record, "done") if record.action.state == "begun" else record


async def until(condition):
    async with timeout(30):
        while True:
            met = condition()
            if await met if inspect.isawaitable(met) else met:
                return
            await asyncio.sleep(0.01)
