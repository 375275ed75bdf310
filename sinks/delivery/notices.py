"""Packs the notices of actions into messages, for the sinks that take them."""

from collections.abc import Sequence
from functools import partial

from rankwatch.incidents import Change
from rankwatch.sinks.delivery.sink import Attempt, Chat, Sink, Told


def notice_sends(sink: Sink, notices: Sequence[Change]) -> list[tuple[Sequence[Change], Attempt]]:
    """A chat gets those of one batch, and so of a storm, in one message."""
    if not isinstance(sink, Told) or not notices:
        return []
    groups = [notices] if isinstance(sink, Chat) else [[notice] for notice in notices]
    return [(group, partial(sink.send_actions, group)) for group in groups]
