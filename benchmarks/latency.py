"""Time from a stall to its Slack message: `python -m benchmarks.latency [--runs N]`.

Plays tests/data/stuck-3d at its own pace through four tailers, Kafka, two workers and Redis, all
on this machine, with default settings. The baseline is the same trace under `analyze`, whose
verdict waits for the stall threshold and for nothing else.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from lab.cluster import Cluster
from lab.playback import DATA, Playback
from lab.processes import wait_until
from lab.slack import FakeSlack
from scripts.localservices import Kafka, Redis

TARGET_S = 10


def measure(folder: Path, **services: str) -> tuple[float, float]:
    """Seconds from the stall to Slack, and to the verdict of `analyze` in trace time."""
    playback = Playback(DATA / "stuck-3d", folder / "traces")
    with (
        FakeSlack() as slack,
        Cluster(folder, **services, slack_webhook=slack.webhook_url) as cluster,
    ):
        cluster.start_tails(playback.folders)
        cluster.start_workers(2)
        with playback:
            (message,) = wait_until(lambda: slack.messages, 90, "the alert")
            heard_ns = time.time_ns()
            if "Rank 6" not in message.text:
                raise SystemExit(f"the alert names another rank: {message.text}")
            (job,) = cluster.output("analyze", DATA / "stuck-3d")["jobs"]
    baseline_ns = job["incidents"][0]["detected_ns"] - playback.truth["onset_ns"]
    return (heard_ns - playback.onset_ns) / 1e9, baseline_ns / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    if runs < 1:
        parser.error("--runs must be at least 1")
    times = []
    with Kafka() as kafka, Redis() as redis, tempfile.TemporaryDirectory() as folder:
        for run in range(1, runs + 1):
            live_s, baseline_s = measure(
                Path(folder, str(run)), kafka=kafka.address, redis=redis.url, prefix=f"run-{run}"
            )
            times.append(live_s)
            print(
                f"run {run}: stall to Slack {live_s:.1f} s, {live_s / baseline_s:.2f} times "
                f"the {baseline_s:.1f} s of analyze",
                flush=True,
            )
    median, worst = statistics.median(times), max(times)
    print(f"median {median:.1f} s, worst {worst:.1f} s (target: at most {TARGET_S} s)")


if __name__ == "__main__":
    main()
