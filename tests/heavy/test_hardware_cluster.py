"""Hardware causes through Kafka and a worker with several partitions."""

import msgspec

from lab.cluster import Cluster
from rankwatch.sinks.redis.queries import Queries
from tests.pipeline.test_hardware import (
    QUICK,
    assert_causes_are_named,
    link_downed,
    readings,
    three_jobs,
)
from tests.support.telemetry import FakeExporter


def test_a_producer_without_traces_serves_the_jobs_of_all_partitions(
    tmp_path, kafka, redis_server, prefix
):
    counter = link_downed(tmp_path)
    services = {"kafka": kafka.address, "redis": redis_server.url, "prefix": prefix}
    with Cluster(tmp_path, **services, partitions=4, **QUICK) as cluster:
        cluster.start_workers(1)
        with (
            three_jobs(tmp_path / "traces") as slow,
            FakeExporter(readings(slow, throttled=False)) as exporter,
        ):
            cluster.start_tails([tmp_path / "traces"])
            env = {"RANKWATCH_SCRAPE": exporter.url, "RANKWATCH_PORTS": str(tmp_path / "ib")}
            cluster.start("tail", "--state-dir", tmp_path / "node-state", env=env)

            def incidents():
                jobs = cluster.query(Queries.jobs).items
                return msgspec.to_builtins([i for job in jobs for i in job.incidents])

            assert_causes_are_named(incidents, exporter, slow, counter)
            assert {job.job for job in cluster.query(Queries.jobs).items} <= {
                "slow",
                "stuck",
                "fine",
            }
