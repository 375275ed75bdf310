"""Tells a pause from a hang, by what the ranks that the job waits for are doing.

Real jobs stop for many seconds while one rank saves, evaluates or generates, and nobody declares
it. docs/detection.md has the table that `_patience` follows.
"""

import hashlib
from dataclasses import dataclass, replace

import msgspec

from rankwatch.activities import ORDINARY, Activity, activity_of
from rankwatch.events import Note
from rankwatch.lifecycle import Cause, Kind
from rankwatch.rules import Rules
from rankwatch.streams.detect.attempt.view import Condition, View
from rankwatch.streams.detect.base.finding import PAUSE, Finding
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.base.stacks import current_note
from rankwatch.streams.detect.stuck import pause_text
from rankwatch.units import SECOND, to_ns

_MAX_PLACES = 64
_FIRST_STACK_NS = 4 * SECOND
"""A rank's first stack comes within this time of its last progress. A later one has changed."""
_LONGEST_SAMPLING_NS = 30 * SECOND
_OWN_WORK = frozenset({"CPU time", "a stack that moves", "device work that completes"})
"""The signs that come from the training thread itself."""
_INNER_FRAMES = ("selectors.py", "threading.py", "queue.py", "multiprocessing/")
"""A wait goes round in these, so they do not tell one place in the program from another."""


@dataclass(frozen=True, slots=True)
class Doing:
    """What one rank is doing while the job waits."""

    cause: Cause
    """DECLARED, RECOGNISED, WORKING, LEARNED or UNKNOWN."""
    what: str | None
    overdue: bool
    """It has taken longer than that can excuse."""
    ordinary: bool = False
    """It is on the ordinary path of a step."""
    place: str | None = None
    """Identifies its stack, where nothing but experience can excuse it."""


class Pauses(msgspec.Struct):
    """The pauses that a job has come back from, in any attempt."""

    places: dict[str, tuple[int, int]] = {}
    """The longest pause at each place in the program, and when one was last seen there."""

    def learn(self, place: str, pause_ns: int, now_ns: int) -> None:
        longest_ns, _ = self.places.pop(place, (0, 0))
        self.places[place] = (max(pause_ns, longest_ns), now_ns)
        if len(self.places) > _MAX_PLACES:
            del self.places[next(iter(self.places))]

    def allowance_ns(self, place: str, now_ns: int, rules: Rules) -> int:
        """How long a pause at `place` may take. 0 if none has been seen there lately."""
        longest_ns, seen_ns = self.places.get(place, (0, now_ns))
        if now_ns - seen_ns > to_ns(rules.learned_pause_ttl_s):
            return 0
        return min(int(rules.stall_factor * longest_ns), to_ns(rules.stall_max_s))

    def weigh(self, hang: Finding, view: View) -> Finding:
        """The hang as it stands, the part of it that is overdue, or the pause that it is so far."""
        subjects = [number for number in hang.culprits or hang.waiting if number in view.ranks]
        if not subjects:
            return hang
        doings = {number: self._doing(view.ranks[number], hang, view) for number in subjects}
        busy = [n for n, doing in doings.items() if doing.cause in _BUSY and not doing.overdue]
        # Beside a busy rank, another may be helping or waiting for it in a way that we cannot see.
        overdue = [
            n for n, doing in doings.items() if doing.overdue and (doing.ordinary or not busy)
        ]
        if not hang.culprits and len(overdue) < len(doings):
            overdue = []  # With nobody to blame, one rank with an excuse explains the stall.
        if not overdue:
            paused = busy or subjects
            first = doings[paused[0]]
            culprits = paused if hang.culprits or len(paused) < len(subjects) else []
            waiting = sorted({*hang.waiting, *hang.culprits}.difference(culprits))
            pause = replace(hang, kind=Kind.PAUSE, key=PAUSE, severity="info", hosts=None)
            pause.cause, pause.place = first.cause, first.place
            pause.culprits, pause.waiting = culprits, waiting
            return pause_text.as_pause(pause, paused, first.what, view)
        first = doings[overdue[0]]
        if len(overdue) < len(hang.culprits) and hang.narrow:
            hang = hang.narrow(overdue)
        # A batch that is late once in mid-epoch says nothing of the next.
        hang.place = None if view.ranks[overdue[0]].is_in_data else first.place
        if first.cause in _BUSY:
            hang.cause = Cause.PHASE_OVERRUN
        return pause_text.as_hang(hang, overdue, first.what, first.cause in _BUSY, view)

    def _doing(self, rank: Rank, hang: Finding, view: View) -> Doing:
        rules, window, started = view.rules, rank.window, view.attempt.pace.started
        stack = current_note(rank, "stack")
        activity = activity_of(stack.detail) if stack else None
        ordinary = activity in ORDINARY or (activity is None and rank.is_in_data)
        wait_ns = hang.age_ns
        budget_ns = to_ns(rules.phase_budget_s if started else rules.startup_budget_s)
        over_budget = wait_ns >= budget_ns
        lost = view.condition_of(rank) is not Condition.ALIVE
        if lost or (hang.culprits and rank.device_is_stuck and not current_note(rank, "work")):
            return Doing(Cause.UNKNOWN, None, wait_ns >= _patience(view, at_once=True), True)
        if rank.excuse:
            return Doing(Cause.DECLARED, f"in phase {rank.excuse.name}", over_budget)
        in_call = not hang.culprits and bool(window.calls)
        if activity and not ordinary and not in_call:
            return Doing(Cause.RECOGNISED, activity.value, over_budget)
        worked_ns, sign = _last_work(rank, stack)
        # A rank inside a call has no other work to do, and one without a stack can show none.
        at_once = ordinary or stack is None or (in_call and activity is None)
        if activity is Activity.STEPPING and sign and _OWN_WORK.isdisjoint(sign.split(", ")):
            # Other threads and processes also work beside a step that is blocked for good.
            sign, at_once = None, False
        idle_ns = min(window.now_ns - worked_ns, wait_ns) if sign else wait_ns
        patience_ns = _patience(view, at_once)
        if not (at_once or in_call) and not (hang.culprits and hang.waiting):
            # Nobody waits for it, and it may itself be waiting for a service.
            patience_ns = max(patience_ns, to_ns(rules.stall_max_s))
        if sign and idle_ns < patience_ns:
            return Doing(Cause.WORKING, f"working ({sign})", over_budget)
        what = Activity.FETCHING.value if rank.is_in_data else None
        place = _place(stack) if stack else hang.place
        # Experience buys a step no more than the grace: one bad hang must not hide the next.
        may_learn = not ordinary or wait_ns < _patience(view, at_once=False)
        if (
            place
            and may_learn
            and idle_ns >= patience_ns
            and self._is_learned(place, wait_ns, view)
        ):
            return Doing(Cause.LEARNED, what, False, ordinary, place)
        return Doing(Cause.UNKNOWN, what, idle_ns >= patience_ns, ordinary, place)

    def _is_learned(self, place: str, wait_ns: int, view: View) -> bool:
        return wait_ns < self.allowance_ns(place, view.now_ns, view.rules)


_BUSY = (Cause.DECLARED, Cause.RECOGNISED, Cause.WORKING)


def _patience(view: View, at_once: bool) -> int:
    """For how long a rank may show no sign of work."""
    if not view.attempt.pace.started:
        return to_ns(view.rules.startup_grace_s)
    if at_once:
        return view.stall_ns()
    return view.stall_ns() + to_ns(view.rules.pause_grace_s)


def _last_work(rank: Rank, stack: Note | None) -> tuple[int, str | None]:
    """When the rank last showed a sign of work, and which. Without any, when it last moved."""
    progress_ns = rank.window.progress_ns
    if work := current_note(rank, "work"):
        return work.ts, work.text
    reports_work = rank.note("work") is not None
    if stack and not reports_work and (after_ns := stack.ts - progress_ns) > _FIRST_STACK_NS:
        # Such a capture looks ever more rarely, so the sign holds until its next look.
        until_ns = stack.ts + min(after_ns // 3, _LONGEST_SAMPLING_NS)
        return min(until_ns, rank.window.now_ns), "a stack that moves"
    return progress_ns, None


def _place(stack: Note) -> str:
    frames = [frame for frame in stack.detail if not any(part in frame for part in _INNER_FRAMES)]
    return hashlib.blake2b(repr(frames or stack.text).encode(), digest_size=8).hexdigest()
