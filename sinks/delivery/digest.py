"""The digest stage: in a storm of alerts, a chat gets one message for many changes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from rankwatch.incidents import Change
from rankwatch.sinks.delivery.sink import Attempt, Chat, Sink
from rankwatch.sinks.delivery.storm import Storm
from rankwatch.sinks.redis.outbox import Entry


@dataclass(frozen=True, slots=True)
class Message:
    """One change, or a digest of several, ready to send."""

    changes: Sequence[Change]
    send: Attempt
    edits: Sequence[tuple[Change, Attempt]] = ()
    """After a digest, these bring each incident's earlier message up to date."""


class DigestStage:
    """A sink that is no chat gets every change at once, in a message of its own."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._chat = sink if isinstance(sink, Chat) else None
        self._storm = Storm()

    def wait_s(self) -> float:
        """How long to let changes gather before the next message. It is 0 outside a storm."""
        return self._storm.wait_s(time.monotonic())

    def batches(self, entries: Sequence[Entry]) -> list[Sequence[Entry]]:
        """The entries to handle together: all of them in a storm, and otherwise one at a time."""
        if entries and self._chat and self._is_storm(len(entries)):
            return [entries]
        return [[entry] for entry in entries]

    def messages(self, changes: Sequence[Change]) -> list[Message]:
        if self._chat and len(changes) > 1 and self._is_storm(len(changes)):
            edits = [(change, partial(self._chat.amend, change)) for change in changes]
            return [Message(changes, partial(self._chat.send_digest, changes), edits)]
        return [Message([change], partial(self._sink.send, change)) for change in changes]

    def count_sent(self, message: Message) -> None:
        if self._chat:
            self._storm.count(len(message.changes), time.monotonic())

    def _is_storm(self, alerts: int) -> bool:
        return self._storm.breaks_with(alerts, time.monotonic())
