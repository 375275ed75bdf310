"""Pairs the begin of a span with its end, for the join, the tailer and the trace readers.

A table of open spans is a plain dict, oldest first, because the join stores its tables in snapshots
and looks into them for every event. Its key is the correlation ID, by which an end or a
cancellation takes a span out again. `open_span` holds the rule for a full table.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from rankwatch.events import Begin, Cancel, End, Event
from rankwatch.limits import MAX_OPEN_SPANS

K = TypeVar("K")
V = TypeVar("V")


def open_span(opened: dict[K, V], key: K, span: V, keep_oldest: bool = False) -> V | None:
    """Adds a span. Returns the one that it displaced, if the table was full.

    That is the oldest, which has most likely lost its end. The join clears such spans out by
    itself, so it asks to keep the oldest: those that remain show where a hang began.
    """
    displaced = None
    if len(opened) >= MAX_OPEN_SPANS and key not in opened:
        displaced = opened.popitem()[1] if keep_oldest else opened.pop(next(iter(opened)))
    opened[key] = span
    return displaced


def pair(opened: dict[int, Begin], events: Iterable[Event]) -> Iterator[Event]:
    """Applies begins, ends and cancellations to `opened`, and yields all other events."""
    for event in events:
        if type(event) is Begin:
            open_span(opened, event.id, event)
        elif type(event) is End or type(event) is Cancel:
            opened.pop(event.id, None)
        else:
            yield event


class SpanIds(Generic[K]):
    """Numbers the spans of one process, for a format that pairs records by a key of its own.

    `report_loss` gets the reason each time that a span is dropped from a full table.
    """

    def __init__(self, report_loss: Callable[[str], None]) -> None:
        self._report_loss = report_loss
        self._open: dict[K, int] = {}
        self._next_id = 0

    def begin(self, key: K, begin: Begin) -> list[Event]:
        """Gives `begin` its id. Returns it, after the cancellation of any span that it replaces."""
        begin.id = self._next_id
        self._next_id += 1
        # A key that is still open has been reused, so its earlier span will never end.
        replaced = self._open.pop(key, None)
        if (displaced := open_span(self._open, key, begin.id)) is not None:
            self._report_loss(f"over {MAX_OPEN_SPANS:,} spans are open, so the oldest is dropped")
            replaced = displaced
        return [begin] if replaced is None else [Cancel(begin.ts, replaced), begin]

    def end(self, key: K, ts: int, error: str | None = None) -> list[Event]:
        """The end of the span under `key`, or nothing if its begin was not seen."""
        span_id = self._open.pop(key, None)
        return [] if span_id is None else [End(ts, span_id, error)]

    def cancel_all(self, ts: int) -> list[Event]:
        opened, self._open = self._open, {}
        return [Cancel(ts, span_id) for span_id in opened.values()]
