"""What one rank has reported through PyTorch, as events that later lines may correct."""

from typing import NamedTuple

from rankwatch.events import UNKNOWN_CALL, Begin, Cancel, End, Event, Group, Meta, Note, Timeout
from rankwatch.log_notes import SEAT
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.logs.torchrun import Failure

WORLD = "world"
MAX_GROUPS = 64
_MAX_CALLS = 64


class Call(NamedTuple):
    name: str = UNKNOWN_CALL
    shape: str | None = None
    """What must agree among the ranks. The logs count elements, and never bytes."""
    group_size: int | None = None


class Place(NamedTuple):
    """A process group, and a rank's index in it."""

    group: str
    member: int


class Reporter:
    def __init__(self, out: Output, meta: Meta) -> None:
        self.meta = meta
        self.failure: Failure | None = None
        """How it ended, once torchrun has said so."""
        self.guess: tuple[Place, int, Call] | None = None
        """A timeout whose group was guessed, since only the status line after it names that."""
        self.in_p2p = self.timed_out = False
        self._out = out
        self._open: dict[str, dict[int, tuple[int, Call]]] = {}
        """The id and call at each position of each group, in the order of the positions."""
        self._declared: set[tuple[str, int | None]] = set()
        self._next_id = 0
        self._seat: Place | None = None

    def emit(self, *events: Event) -> None:
        if events:
            self._out.emit(self.meta, list(events))

    def lacks_room(self, place: Place) -> bool:
        return place.group not in self._open and len(self._open) >= MAX_GROUPS

    def enter(self, ts: int, place: Place, calls: dict[int, Call], moved: bool = False) -> None:
        """Opens the calls that are news, so that ids rise with positions."""
        if self.lacks_room(place):
            return
        held = self._open.setdefault(place.group, {})
        known = {seq: call for seq, (_, call) in held.items()}
        news = {seq: call for seq, call in calls.items() if known.get(seq) in (None, Call())}
        news = {seq: call for seq, call in news.items() if known.get(seq) != call}
        if not news:
            return
        self._declare(ts, place, news[min(news)].group_size)
        if not held and (self._seat is None or moved or news[min(news)] != Call()):
            self._seat = place
            detail = [str(place.member), str(news[min(news)].group_size or 0)]
            self.emit(Note(ts, SEAT, place.group, detail))
        first = min(news)
        self.emit(*(Cancel(ts, held.pop(seq)[0]) for seq in known if seq >= first))
        for seq, call in sorted((known | news).items())[:_MAX_CALLS]:
            if seq >= first:
                held[seq] = self._new_id(), call
                self.emit(
                    Begin(ts, held[seq][0], "coll", call.name, place.group, seq, dtype=call.shape)
                )

    def enter_between(self, ts: int, place: Place, first: int, last: int) -> None:
        """Opens the calls at these positions, of which nothing else is known."""
        seqs = range(first, min(last + 1, first + _MAX_CALLS))
        self.enter(ts, place, dict.fromkeys(seqs, Call()))

    def enter_p2p(self, ts: int, name: str) -> None:
        """The log tells no peer, so the wait cannot be followed, and must not be blamed."""
        if not self.in_p2p:
            self.in_p2p = True
            self.emit(Begin(ts, self._new_id(), "opaque", name))

    def receive(self, ts: int, peer: int) -> None:
        self.in_p2p = True
        self.emit(Begin(ts, self._new_id(), "p2p", "recv", seq=0, peer=peer))

    def settle(self, ts: int, place: Place, seq: int) -> None:
        """Moves a guessed timeout to the group that a status line names for its position."""
        if self.guess is None or self.guess[1] != seq:
            return
        (guessed, _, call), self.guess = self.guess, None
        if guessed != place:
            if wrong := self._open.get(guessed.group, {}).pop(seq, None):
                self.emit(Cancel(ts, wrong[0]))
            self.enter(ts, place, {seq: call}, moved=True)

    def complete(self, ts: int, place: Place, seq: int) -> None:
        """The rank has finished all that it enqueued in a group, which ends at `seq`."""
        if place.group in self._open or self.lacks_room(place):
            return
        self._open[place.group] = {}
        self._declare(ts, place, None)
        if seq >= 0:
            span = self._new_id()
            self.emit(Begin(ts, span, "coll", UNKNOWN_CALL, place.group, seq), End(ts, span))

    def time_out(self, ts: int, waited_ns: int | None) -> None:
        # Later than any end that the same line gave, since an end lifts a timeout.
        self.timed_out = True
        self.emit(Timeout(ts + 1, waited_ns))

    def _declare(self, ts: int, place: Place, size: int | None) -> None:
        size = None if place.group == WORLD else size
        if (place.group, size) in self._declared or len(self._declared) >= MAX_GROUPS:
            return
        self._declared.add((place.group, size))
        if place.group == WORLD:
            self.emit(Group(ts, WORLD, []))
        elif size and place.member < size:
            self.emit(Group(ts, place.group, [], size=size, index=place.member))

    def _new_id(self) -> int:
        self._next_id += 1
        return self._next_id - 1
