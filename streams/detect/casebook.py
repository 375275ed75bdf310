"""The life of a job's incidents: one fault, one incident, which opens, sharpens and resolves."""

import hashlib
from typing import Literal

import msgspec

from rankwatch.batches import UNKNOWN_HOST
from rankwatch.incidents import SEVERITIES, Change, Incident
from rankwatch.limits import MAX_INCIDENTS
from rankwatch.streams.detect.attempt.view import Scene
from rankwatch.streams.detect.base.finding import STALL, Finding
from rankwatch.units import to_ns

_WITNESSES = 8
_PRECEDENCE = {"hang": 0, "deadlock": 1, "crash": 2, "mismatch": 3}
"""A mismatch leads to a crash, and either leads to a hang: the cause names the incident."""

_Event = Literal["open", "escalate", "update", "resolve"]


class Case(msgspec.Struct):
    """An incident, with what is needed to carry it on."""

    incident: Incident
    source: str
    revision: int = 0
    announced: bool = False
    witnesses: dict[int, int] = {}
    """Some ranks that were stalled, and how far each had come."""
    place: str | None = None

    def has_moved_on(self, scene: Scene) -> bool:
        """Whether the stalled ranks were seen to go on. Losing sight of them is no recovery."""
        moved = self._moved(scene)
        return 2 * sum(moved) > len(moved) or not moved

    def is_ending(self, finding: Finding, scene: Scene) -> bool:
        """Whether a finding is the same stall, which some of its ranks have already left."""
        incident = self.incident
        same = (finding.kind, finding.culprits) == (incident.kind, incident.culprits)
        return same and len(finding.waiting) < len(incident.waiting) and any(self._moved(scene))

    def _moved(self, scene: Scene) -> list[bool]:
        ranks = scene.ranks
        return [n in ranks and ranks[n].progress > done for n, done in self.witnesses.items()]


class Casebook(msgspec.Struct):
    job: str
    seed: int
    """With the job's name and a counter it makes ids, which a replay of the input repeats."""
    opened: int = 0
    open: dict[str, Case] = {}
    """By slot."""
    closed: list[Case] = []
    outbox: list[tuple[_Event, Case]] = []

    @property
    def incidents(self) -> list[Incident]:
        cases = [*self.closed, *self.open.values()]
        return sorted((case.incident for case in cases), key=lambda i: i.detected_ns)

    def report(self, finding: Finding, source: str, scene: Scene, attempt: int) -> None:
        """Open an incident for a finding, or bring the one in its slot up to date."""
        case = self.open.get(finding.slot)
        if case is None:
            case = self.open[finding.slot] = Case(self._new(finding, scene.now_ns, attempt), source)
            self._revise(case, finding, source, scene)
            self.outbox.append(("open", case))
            return
        before = case.incident
        if finding.slot.startswith("straggler"):
            # The ranks of a host recover a step apart; the record keeps them all.
            finding.culprits = sorted({*finding.culprits, *before.culprits})
        elif not _supersedes(finding, before, same_source=source == case.source, scene=scene):
            return
        elif case.is_ending(finding, scene):
            return  # The record keeps the stall as it was, and not its last few waiters.
        self._revise(case, finding, source, scene)
        after = case.incident
        if after.severity != before.severity:
            self.outbox.append(("escalate", case))
        elif (after.kind, after.culprits, after.hosts) != (
            before.kind,
            before.culprits,
            before.hosts,
        ):
            self.outbox.append(("update", case))

    def escalate_old_hang(self, scene: Scene) -> None:
        """A hang turns critical with its age, also while we cannot see it."""
        case = self.open.get(STALL)
        if case is None or (case.incident.kind, case.incident.severity) != ("hang", "warning"):
            return
        if scene.now_ns - case.incident.started_ns >= to_ns(scene.rules.critical_after_s):
            case.incident = msgspec.structs.replace(case.incident, severity="critical")
            self.outbox.append(("escalate", case))

    def resolve(self, slot: str, outcome: str, now_ns: int) -> None:
        case = self.open.pop(slot)
        case.incident = msgspec.structs.replace(case.incident, resolved_ns=now_ns, outcome=outcome)
        self.closed.append(case)
        if len(self.closed) > MAX_INCIDENTS:
            infos = (old for old in self.closed if old.incident.severity == "info")
            self.closed.remove(next(infos, self.closed[0]))
        self.outbox.append(("resolve", case))

    def reopen_last_crash(self, since_attempt: int) -> None:
        """Take up the incident of the restart before, when that restart has come to nothing."""
        for case in reversed(self.closed):
            incident = case.incident
            fatal = incident.kind in _PRECEDENCE and incident.outcome == "restarted"
            if fatal and incident.attempt >= since_attempt and STALL not in self.open:
                self.closed.remove(case)
                case.incident = msgspec.structs.replace(incident, resolved_ns=None, outcome=None)
                case.announced = False
                self.open[STALL] = case
                return

    def changes(self, is_news: bool) -> list[Change]:
        """The changes since the last call. What opened as history is announced if it lasts."""
        pending = {id(case): (event, case) for event, case in reversed(self.outbox)}
        self.outbox.clear()
        if is_news:
            for case in self.open.values():
                if not case.announced and case.incident.severity != "info":
                    pending[id(case)] = ("open", case)
        changes = []
        for event, case in pending.values():
            case.revision += 1
            case.announced |= is_news and case.incident.is_open and case.incident.severity != "info"
            event = event if case.incident.is_open else "resolve"
            changes.append(Change(event, case.incident, case.revision, case.announced))
        return changes

    def _new(self, finding: Finding, now_ns: int, attempt: int) -> Incident:
        self.opened += 1
        name = f"{self.job}\0{self.seed}\0{self.opened}".encode()
        return Incident(
            id=hashlib.blake2b(name, digest_size=6).hexdigest(),
            job=self.job,
            attempt=attempt,
            kind=finding.kind,
            severity=finding.severity,
            started_ns=now_ns - finding.age_ns,
            detected_ns=now_ns,
            summary="",
        )

    @staticmethod
    def _revise(case: Case, finding: Finding, source: str, scene: Scene) -> None:
        ranks = scene.ranks
        blamed = [ranks[number] for number in finding.culprits if number in ranks]
        at_fault = blamed if finding.hosts is None else []
        origins = (rank.origin for rank in blamed or ranks.values())
        case.incident = msgspec.structs.replace(
            case.incident,
            kind=finding.kind,
            cause=finding.cause,
            severity=max(finding.severity, case.incident.severity, key=SEVERITIES.index),
            culprits=finding.culprits,
            hosts=sorted({*(finding.hosts or (rank.node for rank in at_fault))} - {UNKNOWN_HOST}),
            waiting=finding.waiting,
            gpu_seconds_lost=round(
                max(finding.gpu_seconds_lost, case.incident.gpu_seconds_lost), 1
            ),
            summary=finding.summary,
            evidence=finding.evidence,
            advice=finding.advice,
            chain=finding.chain,
            pods=sorted({rank.origin.pod for rank in at_fault if rank.origin.pod}),
            devices=sorted(
                {str(meta.device) for r in at_fault if (meta := r.window.meta).device is not None}
            ),
            namespace=next((origin.namespace for origin in origins), None),
        )
        case.source, case.place = source, finding.place
        if finding.slot == STALL:
            stalled = [n for n in finding.waiting or ranks if n in ranks]
            spread = stalled[:: len(stalled) // _WITNESSES + 1]
            case.witnesses = {number: ranks[number].progress for number in spread}


def _supersedes(finding: Finding, incident: Incident, same_source: bool, scene: Scene) -> bool:
    """Whether a finding knows at least as much about a stall as its incident does."""
    if finding.slot != STALL:
        return same_source or bool(finding.culprits and not incident.culprits)
    if finding.cause == "crash_loop" or incident.cause == "crash_loop":
        adds = bool(finding.culprits) or incident.cause != "crash_loop" or not incident.culprits
        return finding.cause == "crash_loop" and adds
    ours, theirs = _PRECEDENCE[finding.kind], _PRECEDENCE[incident.kind]
    named = set(incident.culprits)
    if finding.kind == "crash" and incident.kind in ("hang", "deadlock"):
        # Ranks that die of a watchdog's timeout are the hang's victims, and change nothing.
        fell_first = bool(finding.culprits) and (not named or named.issuperset(finding.culprits))
        gone = [rank for rank in scene.ranks.values() if rank.window.exit]
        alone = all(rank.window.meta.rank in finding.culprits for rank in gone)
        return fell_first and (alone or incident.cause == "unresponsive")
    if ours != theirs:
        return ours > theirs
    if not finding.culprits:
        return not named and same_source and bool(finding.hosts or not incident.hosts)
    if not named:
        return True
    dying = any(rank.window.exit or rank.goodbye_ns for rank in scene.ranks.values())
    return same_source and (
        not dying or named == set(finding.culprits) or finding.kind == "mismatch"
    )
