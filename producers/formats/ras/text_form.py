"""The text form, which lists only the communicators and ranks that stand out."""

import re
from dataclasses import dataclass, field

from rankwatch.producers.formats.ras.answer import (
    MAX_RANKS,
    Absence,
    Answer,
    Communicator,
    Gpu,
    Member,
)

_N = r"(\d{1,18})"
_HOST = r"([\w.:%-]{1,64})"
_VERSION = re.compile(r"NCCL version \d\S* compiled with (?:CUDA|HIP|ROCm) ")
_TOTALS_HEADING = re.compile(r"Nodes Processes GPUs\b")
_COMMUNICATORS = re.compile(r"Communicators\.\.\.")
_TABLE_HEADING = re.compile(r"Group Comms Nodes Ranks ")
_ROW = re.compile(rf"{_N} {_N} \S+ \S+ {_N} \d+ ([A-Z]+) (.+)")
_ENTRY = re.compile(rf"#{_N}-\d+ \(([0-9a-f]{{1,16}})\) (MISMATCH|INCOMPLETE|ERROR)")
_PROCESS = re.compile(rf"Process {_N} on node {_HOST} managing GPUs? {_N}(?:.*\(NVML {_N})?")
_OPERATION = re.compile(r"Communicator ranks have different (\w{1,32}) operation counts")
_MANY = re.compile(rf"{_N} ranks (?:have )?(.+)")
_RANK = re.compile(rf"Rank {_N} (?:has )?(.*?) ?-- (.+)")
_GPU = re.compile(rf"GPU {_N}(?: \(NVML {_N}\))? managed by process {_N} on node {_HOST}")
_LAUNCHED = re.compile(rf"launched up to operation {_N}|not launched any operations")
_MISSING_RANKS = re.compile(r"The missing ranks?: ([\d, ]+)")
_CLOSING = ("FINALIZE", "ABORT", "NOCOMM", "UNKNOWN")
_OPENINGS = (_VERSION, _TOTALS_HEADING, _COMMUNICATORS, _TABLE_HEADING, _ENTRY)
"""In the order in which an answer has them. An excerpt may begin with any."""


def opening(line: str) -> int | None:
    """Which part of an answer the line begins, if any. Its spaces must be single."""
    return next((part for part, pattern in enumerate(_OPENINGS) if pattern.match(line)), None)


@dataclass(slots=True)
class _Entry:
    """All that is said of one communicator."""

    communicator: Communicator
    named: dict[int, Member] = field(default_factory=dict)
    unnamed: dict[str, dict[int, int]] = field(default_factory=dict)
    """By operation and count, how many ranks have it and are not listed."""
    unnamed_error: str | None = None
    missing: int = 0

    def finish(self) -> Communicator:
        rest = {op: [c for c, n in groups.items() if n > 0] for op, groups in self.unnamed.items()}
        lowest = {op: min(counts) for op, counts in rest.items() if counts}
        highest = {op: max(counts) for op, counts in rest.items() if counts}
        members = [
            Member(m.index, m.gpu, {} if m.absent else lowest | m.counts, m.error, m.absent)
            for m in self.named.values()
        ]
        if lowest or self.unnamed_error:
            members.append(Member(None, counts=lowest, error=self.unnamed_error))
        if lowest != highest:
            members.append(Member(None, counts=highest))
        unlisted = self.missing - sum(member.absent is not None for member in members)
        members += [Member(None, absent="silent")] * unlisted
        found = self.communicator
        return Communicator(found.hash, found.size, members, found.closing)


class TextAnswer:
    """Takes the lines of one answer, with single spaces."""

    def __init__(self) -> None:
        self._part = -1
        self._gpus: int | None = None
        self._totals_follow = False
        self._groups: dict[int, tuple[int, int, str]] = {}
        """The rows of the table: how many communicators, their size and their status."""
        self._mismatches_due = 0
        self._in_warnings = False
        self._entries: dict[str, _Entry] = {}
        self._mismatched: set[str] = set()
        self._lost: dict[Gpu, bool] = {}
        """The processes that do not answer, and whether each counts as dead."""
        self._entry: _Entry | None = None
        self._heading = ""
        self._operation = self._said = ""

    @property
    def seems_whole(self) -> bool:
        """An answer has no last line. This says that all that its table announces has begun."""
        return self._in_warnings and bool(self._groups) and self._mismatches_due <= 0

    @property
    def says_anything(self) -> bool:
        return bool(self._groups or self._entries or self._lost)

    def belongs_to_the_next(self, line: str) -> bool:
        part = opening(line)
        if entry := _ENTRY.match(line):
            return entry[3] == "MISMATCH" and entry[2] in self._mismatched
        # A job whose nodes differ has two tables of totals.
        return part is not None and part < self._part + (_OPENINGS[part] is not _TOTALS_HEADING)

    def read(self, line: str) -> bool:
        """Returns whether the line told something. Raises ValueError for impossible numbers."""
        if (part := opening(line)) is not None:
            self._part = part
        if line.startswith("(total)"):
            self._totals_follow = True
        elif self._totals_follow and re.fullmatch(r"\d{1,18}(?: \d{1,18}){2,4}", line):
            self._gpus, self._totals_follow = _size(line.split()[-1]), False
        elif row := _ROW.fullmatch(line):
            self._groups[int(row[1])] = int(row[2]), _size(row[3]), row[4]
            self._mismatches_due += int(row[2]) if "MISMATCH" in row[5] else 0
        elif line in ("INCOMPLETE", "DEAD", "TIMEOUT", "Warnings"):
            self._entry, self._heading = None, line
            self._in_warnings |= line == "Warnings"
        elif entry := _ENTRY.match(line):
            self._begin_entry(int(entry[1]), entry[2], entry[3])
        elif self._entry:
            return self._read_entry(self._entry, line)
        elif process := _PROCESS.match(line):
            gpu = Gpu(process[2], int(process[1]), int(process[4] or process[3]))
            self._lost[gpu] = self._heading == "DEAD"
        else:
            return False
        return True

    def answer(self) -> Answer:
        communicators = [entry.finish() for entry in self._entries.values()]
        for communicator in communicators:
            self._identify_absent(communicator)
        if self._lost and not self._groups and not communicators:  # An excerpt.
            lost = [Member(None, gpu, absent=_absence(dead)) for gpu, dead in self._lost.items()]
            communicators.append(Communicator("", 0, lost))
        gpus = self._gpus
        if gpus is None and [count for count, _, _ in self._groups.values()] == [1]:
            gpus = next(iter(self._groups.values()))[1]  # The only communicator spans the job.
        return Answer(communicators, gpus, complete=False)

    def _identify_absent(self, communicator: Communicator) -> None:
        """Early releases give missing ranks and missing processes in separate lists."""
        absent = [member for member in communicator.members if member.absent]
        dead = {(gpu.host, gpu.pid) for gpu, is_dead in self._lost.items() if is_dead}
        for member in absent:
            if member.gpu is None and len(self._lost) == len(absent) == 1:
                member.gpu = next(iter(self._lost))
            is_dead = member.gpu[:2] in dead if member.gpu else len(dead) == len(self._lost) > 0
            member.absent = _absence(is_dead)

    def _begin_entry(self, group: int, digits: str, heading: str) -> None:
        _, size, status = self._groups.get(group, (0, 0, ""))
        communicator = Communicator(digits.zfill(16), size, closing=status in _CLOSING)
        self._entry = self._entries.setdefault(digits, _Entry(communicator))
        self._heading, self._operation, self._said = heading, "", ""
        if heading == "MISMATCH":
            self._mismatches_due -= 1
            self._mismatched.add(digits)

    def _read_entry(self, entry: _Entry, line: str) -> bool:
        if operation := _OPERATION.match(line):
            self._operation = operation[1]
        elif missing := re.match(rf"Missing communicator data from {_N} rank", line):
            entry.missing = _size(missing[1])
        elif listed := _MISSING_RANKS.fullmatch(line):
            for index in re.findall(_N, listed[1]):
                self._member(entry, index).absent = "silent"
        elif many := _MANY.fullmatch(line):
            self._said = many[2]
            self._apply(entry, None, int(many[1]))
        elif rank := _RANK.fullmatch(line):
            member = self._member(entry, rank[1])
            if gpu := _GPU.match(rank[3]):
                member.gpu = Gpu(gpu[4], int(gpu[3]), int(gpu[2] or gpu[1]))
            self._said = rank[2] or self._said
            self._apply(entry, member, 0 if rank[2] else -1)
        else:
            return False
        return True

    def _apply(self, entry: _Entry, member: Member | None, unnamed: int) -> None:
        """Notes what was last said, of a member or of so many more ranks without a name."""
        said = self._said
        if self._heading == "INCOMPLETE" and member:
            member.absent = "silent"
        elif launched := _LAUNCHED.fullmatch(said):
            operation, count = self._operation or "collective", int(launched[1] or 0)
            groups = entry.unnamed.setdefault(operation, {})
            groups[count] = groups.get(count, 0) + unnamed
            if member:
                member.counts[operation] = count
        elif said.startswith("reported "):
            error = said.removeprefix("reported ")[:64]
            entry.unnamed_error = None if member else error
            if member:
                member.error = error
        elif said.startswith("status "):
            entry.communicator.closing |= said.endswith(_CLOSING)

    @staticmethod
    def _member(entry: _Entry, digits: str) -> Member:
        index = int(digits)
        if index >= (entry.communicator.size or MAX_RANKS):
            raise ValueError(f"rank {index} is outside its communicator")
        return entry.named.setdefault(index, Member(index))


def _absence(dead: bool) -> Absence:
    return "dead" if dead else "silent"


def _size(digits: str) -> int:
    if int(digits) > MAX_RANKS:
        raise ValueError(f"an answer of RAS has over {MAX_RANKS:,} ranks")
    return int(digits)
