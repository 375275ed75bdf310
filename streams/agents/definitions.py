"""The two Faust agents.

    topic events ──> join ──> topic windows ──> detect ──> Redis

Their state is in `Pipeline`, one object for each partition, and not in Faust's tables, which count
twice after a crash. A Faust event holds a bundle of Kafka messages: see `fetching.py`.
"""

from typing import Any

import faust

from rankwatch.streams.agents.kafka import KafkaBus
from rankwatch.streams.runner.pipeline import Pipeline


def define_agents(bus: KafkaBus, pipeline: Pipeline) -> None:
    app = bus.app
    events_topic = bus.topic("join")
    windows_topic = bus.topic("detect")

    @app.agent(events_topic, name="join")
    async def join(stream: faust.StreamT[Any]) -> None:
        """Joins each begin with its end by correlation ID, and sends windows for each rank."""
        async for event in stream.events():
            for message in bus.messages(event):
                if partition := await pipeline.join_partition_for(message):
                    partition.join_by_correlation_id(message)

    @app.agent(windows_topic, name="detect")
    async def detect(stream: faust.StreamT[Any]) -> None:
        """Collects the windows of all ranks of a job, which are judged twice a second."""
        async for event in stream.events():
            for message in bus.messages(event):
                if partition := await pipeline.detect_partition_for(message):
                    partition.add_windows(message)
