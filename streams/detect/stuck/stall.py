"""The ranks that have waited too long, and the graph of what they wait for."""

from dataclasses import dataclass

from rankwatch.streams.detect.attempt.view import View
from rankwatch.streams.detect.stuck.wait_graph import WaitGraph
from rankwatch.streams.tables.rows import IN_CALL, IN_OPAQUE
from rankwatch.units import SECOND, to_ns


@dataclass(slots=True)
class Stall:
    view: View
    graph: WaitGraph
    waiters: list[int]
    """The live ranks that are in a call or an opaque span, however briefly."""
    wait_ns: int
    """The longest of their waits, on that rank's own clock."""

    def others_than(self, culprits: list[int]) -> list[int]:
        return sorted(set(self.waiters).difference(culprits))

    @property
    def gpu_seconds_lost(self) -> float:
        return self.view.attempt.size * self.wait_ns / SECOND if self.view.wait_is_stated else 0


def find_stall(view: View) -> Stall | None:
    """None unless some live rank has been in one call for the stall threshold.

    In start-up the shortest threshold counts, since no budget excuses a deadlock.
    """
    at_least_ns = to_ns(view.rules.stall_min_s)
    if view.longest_quiet_ns < at_least_ns or "calls" in view.attempt.gaps:
        return None
    if view.attempt.pace.started:
        at_least_ns = view.stall_ns()
    ranks = view.ranks
    quiet_ns, waits = ranks.quiet_ns, view.alive & ranks.having(IN_CALL | IN_OPAQUE)
    stalled = (waits & (quiet_ns >= at_least_ns)).nonzero()[0]
    if not len(stalled):
        return None
    # Longest wait first, so that a root is reported with the call that it missed first.
    graph = WaitGraph(view, ranks.numbers(stalled[(-quiet_ns[stalled]).argsort(kind="stable")]))
    unclear = (waits & (ranks.rows["call_group"] == 0)).nonzero()[0]
    for slot, number in zip(unclear.tolist(), ranks.numbers(unclear), strict=True):
        waits[slot] = bool(graph.position(number) or ranks[number].opaque)
    waiters = ranks.numbers(waits)
    wait_ns = int(view.quiet_ns(waiters).max(initial=0))
    return Stall(view, graph, waiters, wait_ns) if wait_ns >= at_least_ns else None
