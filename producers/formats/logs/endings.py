"""Ties a log's errors and its launchers' reports to ranks, and tells one run from the next."""

import re
from collections import Counter
from dataclasses import dataclass, field
from signal import SIGABRT, SIGKILL, SIGTERM

from rankwatch import log_notes
from rankwatch.events import Exit, Note
from rankwatch.known_errors import is_symptom, recognise
from rankwatch.limits import MAX_WORLD
from rankwatch.producers.formats.base.bounded import MAX_KEPT, keep
from rankwatch.producers.formats.base.format import Output
from rankwatch.producers.formats.logs import launchers, torchrun
from rankwatch.producers.formats.logs.launchers import Ended, Failed, Launched, Signalled, Stopped
from rankwatch.producers.formats.logs.runs import Runs, Speaker
from rankwatch.producers.formats.logs.tracebacks import Error, Tracebacks

_LINES_OF_ANOTHER_RUN = 300
_LINES_BEFORE_AN_ENDING = 300
_LINES_BEFORE_THE_END = 8
"""An error that may have been caught counts only so near to a launcher's report, or to the end."""
_MAX_UNRANKED = 64
_MAX_LOCAL_RANKS = 64
_COMMUNICATOR_SIZE = re.compile(r" rank \d{1,7} nranks (\d{1,6}) ")
_NUMBER = re.compile(r"\d+")
_OF_A_TEARDOWN = ("BrokenPipeError", "ConnectionResetError", "EOFError")
"""Loggers and loaders print these as a healthy job shuts down."""
_ADVISORY = ("CollectiveFingerPrint", "WorkNCCL(", "ncclUniqueId")
"""torch.py reads these errors as calls."""


@dataclass(slots=True)
class _Run:
    errors: dict[Speaker, Error] = field(default_factory=dict)
    repeats: Counter[Speaker] = field(default_factory=Counter)
    maybe_caught: dict[int, Error] = field(default_factory=dict)
    """By line."""
    signalled: dict[int, str] = field(default_factory=dict)
    """The launcher that ended each pid."""
    last_launcher: str = ""
    exited: set[Speaker] = field(default_factory=set)
    gone: set[int] = field(default_factory=set)
    """Ranks whose launcher has exited."""
    size: int = 0
    has_failed: bool = False
    is_ending: bool = False
    """Slurm is ending the tasks that are left."""
    is_stopped: bool = False
    last_trouble: int = 0
    """The line of the last stop, exit or error."""
    ran_on: bool = False
    """It has printed much since it was stopped: it is slow to end, or has been started again."""
    held: dict[int, Error] = field(default_factory=dict)
    """The symptoms since then, by line. They count if it turns out to be another run."""


class Endings:
    def __init__(self, out: Output, runs: Runs) -> None:
        self._out, self._runs = out, runs
        self._tracebacks = Tracebacks()
        self._summaries = torchrun.Summaries()
        self._run, self._run_number = _Run(), 0
        self._has_node_launcher = False
        """Then a task of Slurm is a whole node, and no rank."""
        self._size = 0

    def read(self, number: int, text: str) -> None:
        self._follow_runs()
        if "  : " in text and (entry := torchrun.FIELD.search(text)):
            self._summary(number, entry)
        elif (report := launchers.report_in(text)) is not None:
            self._runs.note_time(text[:200])
            self._report(number, report)
        elif " nranks " in text and (size := _COMMUNICATOR_SIZE.search(text)):
            self._size = max(self._size, int(size[1]))
        elif " NCCL INFO " not in text and (error := self._tracebacks.read(number, text)):
            self._error(error)
        if self._runs.has_spoken:
            self._tell_size()

    def finish(self, last_line: int) -> None:
        self._follow_runs()
        errors = self._run.maybe_caught.values()
        if any(_ends_the_log(error, last_line) for error in errors):
            self._confirm(last_line)

    @property
    def last_unconfirmed(self) -> Error | None:
        """The last error that the program may have caught."""
        return next(reversed(self._run.maybe_caught.values()), None)

    def _follow_runs(self) -> None:
        if self._run_number != self._runs.number:
            self._run, self._run_number = _Run(), self._runs.number
            self._tracebacks.start_next_run()
            self._size = 0

    def _next_run(self) -> None:
        self._runs.start_next()
        self._follow_runs()

    def _tell_size(self) -> None:
        seen = self._tracebacks
        tasks = seen.highest_task + 1 if seen.tasks_are_ranks else 0
        size = min(max(self._size, seen.highest_rank + 1, tasks), MAX_WORLD)
        if size > self._run.size:
            self._run.size = size
            self._runs.say("launcher", Note(0, log_notes.SIZE, str(size)))

    def _error(self, error: Error) -> None:
        run, rank = self._run, error.rank
        has_ended = rank in run.gone or (rank in run.exited and rank in run.errors)
        if rank is not None and has_ended and not error.revises:
            self._next_run()
        self._note_trouble(error.line, may_follow_a_stop=is_symptom(error.text))
        run = self._run
        if run.ran_on:
            keep(run.held, error.line, error._replace(revises=None))
        if run.is_stopped or any(words in error.text for words in _ADVISORY):
            return
        if error.text.startswith("KeyboardInterrupt"):
            self._stop("it was interrupted, as by Ctrl-C")
        elif error.fatal or (run.has_failed and recognise(error.text)):
            self._record(error)
        else:
            if error.revises and not _replaces(error, error.revises):
                return
            if error.revises:
                run.maybe_caught.pop(error.revises.line, None)
            keep(run.maybe_caught, error.line, error._replace(revises=None), _MAX_UNRANKED * 64)

    def _note_trouble(self, line: int, may_follow_a_stop: bool) -> None:
        """A requeued job writes on into the same log, and few launchers say that they start."""
        run = self._run
        run.ran_on |= run.is_stopped and line - run.last_trouble > _LINES_OF_ANOTHER_RUN
        if run.ran_on and not may_follow_a_stop:
            self._next_run()
            for error in run.held.values():
                self._error(error)
        self._run.last_trouble = line

    def _confirm(self, line: int) -> None:
        """The job has failed, so the errors just before that were not caught."""
        errors, self._run.maybe_caught = list(self._run.maybe_caught.values()), {}
        recent: list[Error] = []
        for error in reversed(errors):
            if line - error.line > _LINES_BEFORE_AN_ENDING:
                break
            recent.append(error)
            line = error.line
        for error in reversed(recent):
            self._record(error)

    def _record(self, error: Error, host: str | None = None) -> None:
        run, rank = self._run, error.rank
        if rank is None and self._tasks_are_ranks():
            rank = error.task
        speaker: Speaker = (
            _NUMBER.sub("", error.text)[:120] + (host or "") if rank is None else rank
        )
        first = run.errors.get(speaker)
        if rank is None:
            if first is None and sum(isinstance(s, str) for s in run.errors) >= _MAX_UNRANKED:
                self._out.skip(error.line, f"over {_MAX_UNRANKED} different errors without a rank")
                return
            run.repeats[speaker] += first is None or error.revises is None
            error = first or error
        elif self._is_aftermath(rank, error):
            return
        elif first and not _replaces(error, first):
            if not (error.revises and error.frame):
                return
            error = first._replace(frame=error.frame)  # The outer traceback has the user's line.
        keep(run.errors, speaker, error)
        place = f"{self._out.path.name}:{error.line}"
        detail = [error.frame, place, str(run.repeats[speaker] or 1)]
        if error.first_only:
            detail.append("first only")
        self._runs.say(speaker, Note(0, log_notes.RAISED, error.text, detail))
        if host:
            self._runs.say(speaker, Note(0, log_notes.HOST, host))

    def _is_aftermath(self, rank: int, error: Error) -> bool:
        """A rank whose call has timed out goes on with garbage, and may fail in any way."""
        reporter = self._runs.reporters.get(rank)
        return bool(reporter and reporter.timed_out) and (
            not recognise(error.text) or is_symptom(error.text)
        )

    def _tasks_are_ranks(self) -> bool:
        seen = self._tracebacks
        return seen.tasks_are_ranks or (seen.highest_rank >= 0 and not self._has_node_launcher)

    def _report(self, line: int, report: launchers.Report) -> None:
        if not isinstance(report, Launched | Signalled):
            self._note_trouble(line, _may_follow_a_stop(report))
        run = self._run
        if isinstance(report, Launched):
            self._has_node_launcher = True
            if run.has_failed or run.is_stopped:
                self._next_run()
                # It may never print an error, and must still replace the run before.
                self._runs.say("launcher", Note(0, log_notes.SIZE, "1"))
        elif isinstance(report, Signalled):
            if report.pid is None:
                run.is_ending = True
            else:
                alone = self._tracebacks.highest_task <= 0
                if report.launcher == launchers.SPAWN and run.has_failed and alone:
                    self._next_run()  # The parent's last words come after it has ended its ranks.
                    run = self._run
                self._has_node_launcher, run.last_launcher = True, report.launcher
                keep(run.signalled, report.pid, report.launcher)
        elif isinstance(report, Stopped):
            self._stop(report.reason)
        elif isinstance(report, Failed):
            self._fail(line)
            self._record(Error(report.error, line, None, None, "", True, None), report.host)
        elif not (report.by_the_shell and run.has_failed):
            self._ended(line, report)

    def _fail(self, line: int) -> None:
        self._run.has_failed = True
        self._confirm(line)

    def _stop(self, reason: str) -> None:
        if not self._run.is_stopped:
            self._run.is_stopped = True
            self._runs.say("stop", Note(0, log_notes.STOP, reason), Exit(0, signal=int(SIGTERM)))

    def _ended(self, line: int, ended: Ended) -> None:
        if ended.tasks and self._tasks_are_ranks() and not self._run.exited.isdisjoint(ended.tasks):
            self._next_run()  # Slurm reports each task of a step once.
        run, code = self._run, ended.code
        self._has_node_launcher |= ended.local_rank is not None
        if ended.error and not (run.is_stopped and is_symptom(ended.error)):
            self._record(Error(ended.error, line, None, None, "", True, None), ended.host)
        elif run.is_stopped or (run.is_ending and code == -SIGKILL):
            code = -SIGTERM
        if code and code != -SIGTERM:
            self._fail(line)
        ranks = ended.ranks or (ended.tasks if self._tasks_are_ranks() else ())
        if not ended.tasks:
            self._size = max(self._size, self._local_size(ended.local_rank or 0))
        for rank in ranks:
            self._exit(rank, code, ended.host)
        if not ranks and code and code != -SIGTERM:
            # The global rank is not known. If torchrun's summary follows, it will say more.
            who = "a process" if ended.local_rank is None else f"local rank {ended.local_rank}"
            self._exit(f"task {ended.tasks[0]}" if ended.tasks else who, code, ended.host)

    def _local_size(self, local_rank: int) -> int:
        """The least number of ranks that the launcher which has just failed was running."""
        run = self._run
        stopped = sum(name == run.last_launcher for name in run.signalled.values())
        # Without its pid, one launcher's lines cannot be told from another's.
        known = stopped + 1 if run.last_launcher else stopped
        return max(local_rank + 1, min(known, _MAX_LOCAL_RANKS))

    def _exit(self, speaker: Speaker, code: int, host: str | None) -> None:
        if speaker in self._run.exited:
            return
        self._run.exited.add(speaker)
        notes = [Note(0, log_notes.HOST, host)] if host else []
        self._runs.say(speaker, *notes, Exit(0, signal=-code) if code < 0 else Exit(0, code=code))

    def _summary(self, number: int, entry: re.Match[str]) -> None:
        if (failure := self._summaries.read(entry)) is None:
            if entry["code"]:
                self._out.skip(number, "an entry of torchrun's summary without its rank")
            return
        self._has_node_launcher = True
        reporter = self._runs.reporters.get(failure.rank)
        if reporter and reporter.failure == failure:
            return
        if reporter and reporter.failure:
            self._next_run()
        ts = self._runs.time(entry.string[: entry.start()], failure.date)
        run, code = self._run, failure.code
        if run.is_stopped or (code == -SIGKILL and failure.pid in run.signalled):
            code = -SIGTERM  # It was too slow to obey a request to stop.
        self._fail(number)
        reporter = self._runs.reporters.get(failure.rank)
        reporter = reporter or self._runs.reporter(failure.rank, ts, repr(failure), failure)
        reporter.failure = failure
        self._exit(failure.rank, code, failure.host)
        first = max(failure.rank - failure.local_rank, 0)
        neighbours = range(first, first + self._local_size(failure.local_rank))
        if len(run.gone) < MAX_KEPT:
            run.gone.update(neighbours[:_MAX_LOCAL_RANKS])
        for rank in neighbours[:_MAX_LOCAL_RANKS]:
            if rank in run.errors and rank != failure.rank and failure.host:
                self._runs.say(rank, Note(0, log_notes.HOST, failure.host))


def _may_follow_a_stop(report: launchers.Report) -> bool:
    """Slurm reports the tasks of a stopped job too, and kills those that are slow to obey."""
    if isinstance(report, Ended):
        is_usual = report.code > 0 or report.code in (-SIGKILL, -SIGABRT)
        return report.code == -SIGTERM or (bool(report.tasks) and is_usual and not report.error)
    return isinstance(report, Stopped)


def _ends_the_log(error: Error, last_line: int) -> bool:
    """Whether an error that no launcher has confirmed is the last thing that happened."""
    if error.text.startswith(_OF_A_TEARDOWN):
        return False
    raised_a_cause = error.frame and recognise(error.text) and not is_symptom(error.text)
    return last_line - error.line <= _LINES_BEFORE_THE_END * (5 if raised_a_cause else 1)


def _replaces(error: Error, earlier: Error) -> bool:
    """A process's first error stands, unless a later one says more about the cause."""
    known, known_earlier = recognise(error.text), recognise(earlier.text)
    if error.line == earlier.line:
        return True
    if known_earlier:
        return bool(known) and is_symptom(earlier.text) and not is_symptom(error.text)
    return error.revises is not None
