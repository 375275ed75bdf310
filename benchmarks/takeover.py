"""An upgrade in mid-hang: `python -m benchmarks.takeover PYTHON`.

PYTHON has an earlier release installed. Its sidecars publish throughout, and its worker announces
a hang. This checkout's worker then takes over, and must keep the incident and its Slack thread.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from lab.chaos.jobs import Jobs
from lab.cluster import Cluster
from lab.processes import wait_until
from lab.slack import FakeSlack
from scripts.localservices import Kafka, Redis

_HOLD_S = 20
"""Longer than any threshold after which the new worker might judge the hang anew."""


def take_over(folder: Path, cluster: Cluster, slack: FakeSlack, python: str, kill: bool) -> bool:
    earlier = (python, "-m", "rankwatch")
    old = cluster.start("worker", program=earlier)
    cluster.workers.append(old)
    cluster.await_balance()
    with Jobs(folder / "traces", ranks_per_host=4, run_ahead=3) as jobs:
        job = jobs.start("job")
        for path in jobs.folders:
            state = folder / "state" / path.name
            cluster.start("tail", path, "--sidecar", "--state-dir", state, program=earlier)
        wait_until(lambda: (status := cluster.job()) and status.spans > 1000)
        job.hang()
        (message,) = wait_until(lambda: list(slack.messages))
        (before,) = wait_until(lambda: cluster.job().incidents)
        time.sleep(1)  # For the old worker to record Slack's answer.
        old.reap() if kill else old.stop()
        cluster.start_workers(1)
        time.sleep(_HOLD_S)
        held = cluster.job()
        job.finish()
        wait_until(lambda: cluster.job().state == "finished")
        wait_until(lambda: any("recovered" in post.text.lower() for post in slack.messages[1:]))
    status, (expected,) = cluster.job(), cluster.output("analyze", *job.paths)["jobs"]
    checks = {
        "still hung under the new worker": held.state == "hung",
        "one incident, with its id": [i.id for i in status.incidents] == [before.id],
        "the same culprit": status.incidents[0].culprits == before.culprits == [job.culprit],
        "replies only in its thread": {m.thread_ts for m in slack.messages[1:]} == {message.ts},
        "every span, once": (status.spans, status.lost_records) == (expected["spans"], 0),
    }
    for name, passed in checks.items():
        print(f"{'ok' if passed else 'FAILED':8}{name}")
    return all(checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", metavar="PYTHON")
    python, passed = parser.parse_args().python, True
    with Kafka() as kafka, Redis() as redis:
        for prefix in ("stopped", "killed"):
            print(f"The old worker is {prefix}:")
            with tempfile.TemporaryDirectory() as name, FakeSlack() as slack:
                services = {"kafka": kafka.address, "redis": redis.url, **slack.bot_settings}
                with Cluster(Path(name), **services, prefix=prefix) as cluster:
                    passed &= take_over(Path(name), cluster, slack, python, prefix == "killed")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
