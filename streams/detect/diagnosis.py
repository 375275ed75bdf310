"""Asks the detectors about one attempt. None of them changes anything."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from rankwatch.lifecycle import Cause, Kind
from rankwatch.streams.detect.attempt.view import View
from rankwatch.streams.detect.base.finding import NOT_MINE, SILENCE, TOO_EARLY, Answer, Finding
from rankwatch.streams.detect.stuck.crash import find_crash, find_unexplained_ending
from rankwatch.streams.detect.stuck.deadlock import find_deadlock
from rankwatch.streams.detect.stuck.hang import find_hang
from rankwatch.streams.detect.stuck.idle import find_idle
from rankwatch.streams.detect.stuck.logged_hang import find_logged_hang
from rankwatch.streams.detect.stuck.mismatch import find_mismatch
from rankwatch.streams.detect.stuck.no_signal import find_no_signal
from rankwatch.streams.detect.stuck.postmortem import find_postmortem
from rankwatch.streams.detect.stuck.stall import Stall, find_stall
from rankwatch.streams.detect.stuck.standings import find_standing
from rankwatch.streams.detect.stuck.step_hang import find_step_hang
from rankwatch.streams.detect.stuck.testimony import is_a_log

T = TypeVar("T")


class StallDetector(NamedTuple):
    """Explains why a job stands still or has ended."""

    kind: Kind | None
    """It is not asked about a source that cannot show this kind. With None it is always asked."""
    find: Callable[[View, Stall | None], Answer]
    """The stall is None unless live ranks have waited too long in a call."""


STALL_DETECTORS = (
    StallDetector(Kind.HANG, find_standing),
    StallDetector(Kind.MISMATCH, find_mismatch),
    StallDetector(None, find_postmortem),
    StallDetector(Kind.CRASH, find_crash),
    StallDetector(Kind.DEADLOCK, find_deadlock),
    StallDetector(Kind.HANG, find_logged_hang),
    StallDetector(Kind.HANG, find_hang),
    StallDetector(Kind.HANG, find_step_hang),
    StallDetector(Kind.HANG, find_idle),
)
"""Causes come before their effects, and the first whose case it is decides. The detectors of pace
are the fields of `Attempt`."""


@dataclass(slots=True)
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    undecided: set[Kind] = field(default_factory=set)
    """The kinds whose detector needs more time. It has not said that all is well."""
    errors: list[Exception] = field(default_factory=list)
    """What detectors raised. With any, the lack of a finding means nothing."""

    def ask(self, question: Callable[..., T], *arguments: object) -> T | None:
        """None if it fails, so that a fault in one detector does not silence the others."""
        try:
            return question(*arguments)
        except Exception as error:
            self.errors.append(error)
            return None

    def note(self, kind: Kind, answer: Answer | None) -> bool:
        """Take in an answer. Returns whether it was the detector's case."""
        if isinstance(answer, Finding):
            self.findings.append(answer)
        elif answer is TOO_EARLY:
            self.undecided.add(kind)
        return answer is not None and answer is not NOT_MINE


def diagnose(view: View) -> Diagnosis:
    diagnosis = diagnose_stall(view)
    attempt = view.attempt
    explained = any(f.key == SILENCE or f.cause is Cause.NODE_LOST for f in diagnosis.findings)
    # A source that writes only now and then is silent by nature.
    steady = not {"history", "begins", "records"}.intersection(attempt.gaps)
    if steady and not explained:
        diagnosis.note(Kind.NO_SIGNAL, diagnosis.ask(find_no_signal, view))
    context = attempt.context(view.rules)
    for detector in attempt.pace_detectors:
        diagnosis.findings += diagnosis.ask(detector.findings, context) or ()
    return diagnosis


def diagnose_stall(view: View) -> Diagnosis:
    diagnosis, unseen = Diagnosis(), view.attempt.cannot
    if view.restarted and not is_a_log(view):
        # Its ranks' last records may still be on their way, so their waits prove nothing.
        unseen = unseen | {Kind.HANG, Kind.DEADLOCK}
    stall = None if Kind.HANG in unseen else diagnosis.ask(find_stall, view)
    for kind, find in STALL_DETECTORS:
        if kind not in unseen and diagnosis.note(
            kind or Kind.CRASH, diagnosis.ask(find, view, stall)
        ):
            break
    if not diagnosis.findings and not diagnosis.undecided & {Kind.MISMATCH, Kind.CRASH}:
        diagnosis.note(Kind.CRASH, diagnosis.ask(find_unexplained_ending, view, stall))
    return diagnosis
