"""Asks the node facts about one job: for the cause of each open incident, and for other faults."""

from collections.abc import Iterable
from itertools import islice

import msgspec

from rankwatch.incidents import Incident
from rankwatch.lifecycle import Cause, Kind
from rankwatch.streams.detect.attempt.view import View
from rankwatch.streams.detect.base.finding import Finding
from rankwatch.streams.detect.causes import slowness, stalls
from rankwatch.streams.detect.causes.explanation import (
    Explanation,
    Strength,
    evidence,
    lines,
    sentence,
    widespread,
)
from rankwatch.streams.detect.causes.seats import Hit, Machines, Seat
from rankwatch.units import SECOND

_MOST_SEATS = 64
_MOST_NODES, _MOST_NOTED_NODES = 4096, 32
_NOTED_FOR_NS = 600 * SECOND


class Inquiry(msgspec.Struct):
    """Into the cause of one incident."""

    found: Explanation | None = None
    seats: list[Seat] = []
    """Its culprits, or the ranks of a small job, as they were last seen."""
    hosts: int = 0
    ranks: int = 0

    def pursue(self, plain: Incident, machines: Machines, view: View, current: bool) -> None:
        """`current` says that the view shows the attempt that the incident is about."""
        if plain.kind in (Kind.STRAGGLER, Kind.SLOWDOWN):
            found = self._of_slowness(plain, machines, view) if machines.nodes else None
        elif stalls.is_explicable(plain):
            found = self._of_stall(plain, machines, view, current)
        else:
            found = self.found = None
        if found and (self.found is None or found.strength >= self.found.strength):
            self.found = found

    def _of_slowness(self, plain: Incident, machines: Machines, view: View) -> Explanation | None:
        ranks, age_ns = view.ranks, view.now_ns - view.lag_ns - plain.started_ns
        if plain.kind == Kind.STRAGGLER:
            seats = _seats(view, plain.culprits)
            near = [
                n for seat in seats for name in seat.names for n in ranks.by_place.get(name, ())
            ]
            peers = {*near, *islice(ranks, _MOST_SEATS)}.difference(plain.culprits)
            return slowness.explain_straggler(machines, seats, _seats(view, sorted(peers)), age_ns)
        if plain.cause != Cause.COMMUNICATION:
            return None
        seats = machines.troubled_seats(ranks, _MOST_NODES)
        found = slowness.explain_slowdown(list(machines.hits(seats)), _hosts(view), age_ns)
        if found and found.strength is Strength.REMARK:
            self.found = None  # Most hosts have since shown the same.
        return found

    def _of_stall(
        self, plain: Incident, machines: Machines, view: View, current: bool
    ) -> Explanation | None:
        seats = self.seats
        if current:
            small = view.ranks if len(view.ranks) <= _MOST_SEATS else ()
            self.seats = _seats(view, plain.culprits or small)
            self.hosts, self.ranks = _hosts(view), len(view.ranks)
            troubled = machines.troubled_seats(view.ranks, _MOST_NODES)
            seats = list({seat.rank: seat for seat in (*self.seats, *troubled)}.values())
        known = self.found
        moved = known and plain.hosts and set(plain.hosts).isdisjoint(known.hosts)
        if moved and plain.cause == Cause.CRASH_LOOP:
            self.found = None  # It explained an earlier failure.
        before_ns = stalls.lead_ns(view.attempt.pace.step_ns)
        hits = [hit for hit in machines.hits(seats) if stalls.is_timely(hit, plain, before_ns)]
        fatal = [hit for hit in hits if hit.fault.effect == "stops"]
        if known and known.is_network and "port" in widespread(fatal, self.hosts):
            self.found = None  # Most hosts have since shown the same.
        return stalls.explain_stall(
            plain, hits, self.hosts, self.ranks, lambda hit: machines.is_taken(hit, view.ranks)
        )


def recent_faults(machines: Machines, view: View) -> list[Hit]:
    """Of the job's own GPUs and its hosts' links, since it began."""
    seats = machines.troubled_seats(view.ranks, _MOST_NOTED_NODES, view.now_ns - _NOTED_FOR_NS)
    return [
        hit
        for hit in machines.hits(seats)
        if hit.fault.effect != "program"
        and (hit.own or hit.fault.part != "gpu")
        and hit.fault.ts >= hit.seat.now_ns - _NOTED_FOR_NS
        and hit.fault.ts >= view.ranks[hit.seat.rank].window.meta.ts
    ]


def find_survived(hits: list[Hit], incidents: list[Incident], view: View) -> Finding | None:
    """The faults that the job has run on from, and that explain no other incident."""
    told = {(e.host, e.code) for i in incidents if i.kind != Kind.HARDWARE for e in i.hardware}
    lead_ns = stalls.lead_ns(view.attempt.pace.step_ns)
    hits = [
        hit
        for hit in hits
        if hit.seat.moved_ns > hit.fault.ts + lead_ns
        and (hit.seat.name, hit.fault.code) not in told
    ]
    if not hits:
        return None
    first = min(hits, key=lambda hit: hit.fault.effect != "stops")
    remedy = first.fault.remedy or "keep an eye on it"
    return Finding(
        kind=Kind.HARDWARE,
        severity="info",
        hosts=sorted({hit.seat.name for hit in hits}),
        age_ns=max(hit.seat.now_ns - hit.fault.ts for hit in hits),
        summary=f"{sentence(first)}, and the job runs on.",
        evidence=lines(hits),
        advice=f"The job needs nothing now. Once it has left {first.seat.name}, {remedy}.",
        hardware=evidence(hits),
        devices=sorted({hit.seat.device for hit in hits if hit.own and hit.seat.device}),
    )


def _seats(view: View, numbers: Iterable[int]) -> list[Seat]:
    known = (number for number in numbers if number in view.ranks)
    return [Seat.of(number, view.ranks[number]) for number in islice(known, _MOST_SEATS)]


def _hosts(view: View) -> int:
    """No more nodes with faults are read, so most of those stand for most of a larger job's."""
    return min(view.ranks.node_count, _MOST_NODES)
