"""Follows trace files as they grow, and turns them into batches. Knows nothing of Kafka."""

from rankwatch.producers.tailer.checkpoint import Checkpoint
from rankwatch.producers.tailer.tailer import Tailer

__all__ = ["Checkpoint", "Tailer"]
