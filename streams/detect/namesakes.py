"""Sorts processes into jobs, where several live jobs have one name.

A second process for a rank is a restart if the first had ended, and another job if both write at
the same time. Until one of the two is clear, the newcomer's windows are held back. They are not in
snapshots: a window describes its process whole, so the next one makes up for a lost one.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from rankwatch.events import Meta
from rankwatch.rules import Rules
from rankwatch.streams.detect.attempt.attempt import Attempt
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.job import Job
from rankwatch.units import SECOND, to_ns
from rankwatch.windows import Window, Windows

_HELD_WINDOWS = 32
_ONE_CLOCK_NS = SECOND
"""Two processes of one host are two jobs once their lives overlap by this much."""
_TWO_CLOCKS_NS = 4 * SECOND
"""The same for two hosts. Both must also be seen to write for that long, whatever their clocks."""
_GATHERING_NS = 10 * SECOND
"""For so long after a job's last new process, its ranks may be a mixture of two jobs."""


class _Relation(Enum):
    SUCCESSIVE = auto()
    CONCURRENT = auto()
    UNCLEAR = auto()


@dataclass(slots=True)
class _Newcomer:
    held: deque[tuple[Window, Windows]] = field(default_factory=lambda: deque(maxlen=_HELD_WINDOWS))
    heard_ns: int = 0
    first_seen: dict[str, int] = field(default_factory=dict)
    """For itself and each rival: the time of the newest record when it was first compared."""


class Namesakes:
    """The jobs whose traces give one name, oldest first. Nearly always there is only one."""

    def __init__(self, new_job: Callable[[Windows], Job]) -> None:
        self.jobs: list[Job] = []
        self._new_job = new_job
        self._newcomers: dict[str, _Newcomer] = {}
        self._owners: dict[str, Job] = {}
        """By process, where there are several jobs."""

    @property
    def has_newcomers(self) -> bool:
        return bool(self._newcomers)

    def is_sorting(self, job: Job, now_ns: int) -> bool:
        """Whether a job that has just begun may hold ranks of another, so that no verdict holds."""
        if not self._newcomers or not job.sources.by_name:
            return False
        return _may_be_mixed(job.main.attempt, now_ns) and not job.main.previous

    def apply(self, message: Windows, now_ns: int, rules: Rules) -> None:
        self._on_host(message.host).note_skips(message)
        for window in message.windows:
            if job := self._owner(window.meta, message.host):
                job.apply(window, message, now_ns, rules)
            elif window.now_ns - window.last_ns < to_ns(rules.forget_after_s):
                # Not one that has been idle for longer: its job has been forgotten.
                process = window.meta.process
                newcomer = self._newcomers.setdefault(process, _Newcomer())
                newcomer.held.append((window, message))
                newcomer.heard_ns = now_ns
                self._place(process, now_ns, rules, final=False)

    def place_newcomers(self, now_ns: int, rules: Rules, final: bool) -> None:
        for process in list(self._newcomers):
            self._place(process, now_ns, rules, final)

    def remove(self, job: Job) -> None:
        self.jobs = [other for other in self.jobs if other is not job]
        self._owners.clear()

    def _owner(self, meta: Meta, host: str) -> Job | None:
        """The job that the process is known to belong to."""
        if meta.rank is None or meta.gaps:
            return self._on_host(host)  # Only whole traces can show that two jobs live at once.
        if len(self.jobs) == 1:
            return self.jobs[0] if _knows(self.jobs[0], meta) else None
        job = self._owners.get(meta.process) or next(
            (j for j in self.jobs if _knows(j, meta)), None
        )
        if job is not None:
            self._owners[meta.process] = job
        return job

    def _on_host(self, host: str) -> Job:
        if len(self.jobs) == 1:
            return self.jobs[0]
        traced = (job for job in reversed(self.jobs) if job.sources.by_name)
        there = (job for job in traced if any(r.host == host for r in job.main.attempt.processes()))
        return next(there, self.jobs[0])

    def _place(self, process: str, now_ns: int, rules: Rules, final: bool) -> None:
        newcomer = self._newcomers[process]
        window, message = newcomer.held[-1]
        meta = window.meta
        rivals = [(job, _rival(_attempt(job, meta), meta)) for job in self.jobs]
        choices = [job for job, rival in rivals if rival is None]
        if not choices:
            relations = [
                (job, rival, _relation(newcomer, rival, now_ns, rules))
                for job, rival in rivals
                if rival is not None
            ]
            choices = [job for job, _, how in relations if how is _Relation.SUCCESSIVE]
            if not choices and any(how is _Relation.UNCLEAR for *_, how in relations):
                if not final:
                    return
                choices = [job for job, _, how in relations if how is _Relation.UNCLEAR]
            if not choices:
                del self._newcomers[process]  # Before the next line, which may refuse it.
                choices = [self._new_job(message)]
                self.jobs.append(choices[0])
                for job, rival, _ in relations:
                    self._unmix(job, rival, choices[0], window, message, now_ns, rules)
        self._newcomers.pop(process, None)
        self._owners.clear()  # Or it would keep the processes of every earlier attempt.
        job = choices[0]
        if len(choices) > 1:
            job = max(choices, key=lambda job: _closest(_attempt(job, meta), meta, message.host))
        for held, carrier in newcomer.held:
            job.apply(held, carrier, now_ns, rules)

    def _unmix(
        self,
        job: Job,
        rival: Rank,
        other: Job,
        window: Window,
        message: Windows,
        now_ns: int,
        rules: Rules,
    ) -> None:
        """Two jobs that start together fill each other's places. Hand over the newcomer's peers."""
        attempts = job.sources.by_name[window.meta.source]
        ranks = list(attempts.attempt.ranks.values())
        strangers = {
            rank.window.meta.process
            for rank in ranks
            if _kinship(rank, window.meta, message.host)
            > _kinship(rank, rival.window.meta, rival.host)
            and rank is not rival
        }
        if not strangers or not _may_be_mixed(attempts.attempt, now_ns):
            return
        groups = attempts.attempt.groups.declared()
        # What was learned of the mixture, such as calls that differ, holds for neither job.
        attempts.attempt = Attempt(attempts.attempt.number)
        for rank in ranks:
            carrier = Windows(
                message.job, rank.host, groups=groups, origin=rank.origin, partition=rank.partition
            )
            owner = other if rank.window.meta.process in strangers else job
            owner.apply(rank.window, carrier, now_ns, rules)


def _may_be_mixed(attempt: Attempt, now_ns: int) -> bool:
    """A newcomer takes a free place only while the job gathers, or while we first read it."""
    return now_ns - attempt.joined_ns < _GATHERING_NS


def _attempt(job: Job, meta: Meta) -> Attempt | None:
    attempts = job.sources.by_name.get(meta.source)
    return attempts.attempt if attempts else None


def _knows(job: Job, meta: Meta) -> bool:
    attempts = job.sources.by_name.get(meta.source)
    if attempts is None:
        return False
    holder = attempts.attempt.ranks.get(meta.rank or 0)
    if holder and (holder.window.meta == meta or holder.window.meta.process == meta.process):
        return True
    return meta.process in attempts.past


def _rival(attempt: Attempt | None, meta: Meta) -> Rank | None:
    """The process whose place the newcomer would take. None if the job has a place free for it."""
    if attempt is None:
        return None
    holder = attempt.ranks.get(meta.rank or 0)
    resized = None not in (attempt.world, meta.world) and attempt.world != meta.world
    if holder or not resized:
        return holder
    return max(attempt.ranks.values(), key=lambda rank: rank.heard_ns - rank.mute_ns, default=None)


def _relation(newcomer: _Newcomer, rival: Rank, now_ns: int, rules: Rules) -> _Relation:
    window, message = newcomer.held[-1]
    pair = window, rival.window
    overlap_ns = min(w.last_ns for w in pair) - max(w.meta.ts for w in pair)
    seen_ns = min(
        w.last_ns - newcomer.first_seen.setdefault(w.meta.process, w.last_ns) for w in pair
    )
    if message.host == rival.host:
        if overlap_ns > _ONE_CLOCK_NS:
            return _Relation.CONCURRENT
    elif min(overlap_ns, seen_ns) > _TWO_CLOCKS_NS:
        return _Relation.CONCURRENT
    rival_is_over = rival.goodbye_ns is not None or _is_over(
        rival.window, rival.heard_ns, now_ns, rules
    )
    own_is_over = message.goodbye or _is_over(window, newcomer.heard_ns, now_ns, rules)
    # The one that began later must have been read far enough to show an overlap, if there is one.
    unread = overlap_ns >= 0 and message.host == rival.host and any(w.behind for w in pair)
    return (
        _Relation.SUCCESSIVE if (rival_is_over or own_is_over) and not unread else _Relation.UNCLEAR
    )


def _is_over(window: Window, heard_ns: int, now_ns: int, rules: Rules) -> bool:
    if window.exit is not None or window.off is not None:
        return True
    mute = window.now_ns - window.last_ns > to_ns(rules.heartbeat_timeout_s)
    return (mute and not window.behind) or now_ns - heard_ns > to_ns(rules.silence_s)


def _kinship(rank: Rank, meta: Meta, host: str) -> tuple[bool, bool, int]:
    """Greater for a process that was more likely launched together with the rank."""
    own = rank.window.meta
    same_launch = own.launch is not None and own.launch == meta.launch
    if rank.host == host and own.pid is not None and meta.pid is not None:
        return same_launch, True, -abs(own.pid - meta.pid)  # A launcher starts its ranks in a row.
    return same_launch, rank.host == host, -abs(own.ts - meta.ts)


def _closest(attempt: Attempt | None, meta: Meta, host: str) -> tuple[bool, bool, int]:
    ranks = attempt.ranks.values() if attempt else ()
    return max((_kinship(rank, meta, host) for rank in ranks), default=(False, False, 0))
