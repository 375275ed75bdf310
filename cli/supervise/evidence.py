"""Saves what a post-mortem needs, before a hung job is stopped.

Each part has a thread of its own, so one that fails or blocks costs only itself.
"""

import contextlib
import os
import re
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from rankwatch.cli.supervise import last_words
from rankwatch.cli.supervise.last_words import RankTrace, Record
from rankwatch.cli.supervise.traces import folder_time
from rankwatch.incidents import Incident
from rankwatch.producers.capture.runtime import dumps
from rankwatch.sinks.redis.history import History
from rankwatch.sinks.web.standalone import saved_page
from rankwatch.status import JobReport

LONGEST_S = 20.0
_ANSWER_S = 10.0
_ALIVE_S = 5.0
"""A rank that has written nothing for this long is not waited for."""
_MAX_ASKED = 1024
_MAX_DUMP_BYTES = 16 << 20
_MAX_ALL_DUMPS_BYTES = 512 << 20
_MAX_FILE_BYTES = 64 << 20


class Evidence:
    def __init__(self, traces: Path, incident: Incident, report: JobReport) -> None:
        self.folder: Path | None = None
        self.missing: dict[str, str] = {}
        """Why a part was not saved, or not all of it."""
        self._traces, self._incident, self._report = traces, incident, report
        self._deadline = 0.0

    def save(self, paths: Sequence[str], history: History, longest_s: float = LONGEST_S) -> None:
        """Returns within `longest_s`, and never raises. `paths` are the job's trace files."""
        began = time.monotonic()
        self._deadline = began + 0.8 * longest_s
        self._attempt({"the folder": self._make_folder}, began + longest_s)
        if self.folder is None:
            return
        report, ranks = self._report, threading.Lock()
        found: list[RankTrace] = []

        def traces() -> list[RankTrace]:
            with ranks:
                if not found:
                    found.extend(last_words.newest_traces(paths, began + longest_s / 3))
                    culprits = set(self._incident.culprits)
                    found.sort(key=lambda trace: trace.meta.rank not in culprits)
            return found

        parts: dict[str, Callable[[], None]] = {
            "incident.json": lambda: self.write_incident(self._incident),
            "report.html": lambda: self._write(
                "report.html", saved_page([report], {report.status.job: history})
            ),
            "stacks.txt": lambda: self._by_rank("stacks.txt", traces(), last_words.stack_lines),
            "calls.txt": lambda: self._by_rank("calls.txt", traces(), last_words.call_lines),
            "the ranks' dumps": lambda: self._ask_ranks(traces()),
        }
        self._attempt(parts, began + longest_s)

    def write_incident(self, incident: Incident) -> None:
        self._write("incident.json", msgspec.json.format(msgspec.json.encode(incident)) + b"\n")

    def _attempt(self, parts: dict[str, Callable[[], None]], deadline: float) -> None:
        def attempt(name: str) -> None:
            try:
                parts[name]()
            except Exception as error:
                self.missing[name] = getattr(error, "strerror", None) or str(error) or repr(error)

        threads = {n: threading.Thread(target=attempt, args=[n], daemon=True) for n in parts}
        for thread in threads.values():
            thread.start()
        for name, thread in threads.items():
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                self.missing[name] = "it took too long"

    def _make_folder(self) -> None:
        parent = self._traces / dumps.EVIDENCE
        parent.mkdir(exist_ok=True)
        job = re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", self._incident.job)[:100]
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        folder = Path(tempfile.mkdtemp(prefix=f"{job}-{stamp}-", dir=parent))
        with contextlib.suppress(OSError):  # Whoever may read the traces may read this.
            folder.chmod(parent.stat().st_mode & 0o7777)
        self.folder = folder

    def _write(self, name: str, data: bytes) -> None:
        assert self.folder is not None
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError(f"it has over {_MAX_FILE_BYTES >> 20} MiB")
        (self.folder / name).write_bytes(data)

    def _by_rank(
        self, name: str, traces: list[RankTrace], lines_of: Callable[[list[Record]], list[str]]
    ) -> None:
        """Culprits come first, and ranks with the same lines share them."""
        titles = defaultdict(list)
        size = 0
        for done, trace in enumerate(traces):
            lines = lines_of(trace.last_records()) or ["(nothing was recorded)"]
            body = "".join(f"  {line}\n" for line in lines).encode(errors="replace")
            title = f"{trace.title}\n".encode(errors="replace")
            size += len(title) + (0 if body in titles else len(body) + 1)
            if size > _MAX_FILE_BYTES or time.monotonic() > self._deadline:
                self.missing[name] = f"it has only {done:,} of {len(traces):,} ranks"
                break
            titles[body].append(title)
        self._write(name, b"\n".join(b"".join(ranks) + body for body, ranks in titles.items()))

    def _ask_ranks(self, traces: list[RankTrace]) -> None:
        assert self.folder is not None
        asked = [trace for trace in traces if trace.meta.proc][:_MAX_ASKED]
        if not asked:
            return
        request = {
            "folder": self.folder.name,
            "procs": [trace.meta.proc for trace in asked],
            "max_bytes": min(_MAX_DUMP_BYTES, _MAX_ALL_DUMPS_BYTES // len(asked)),
        }
        launches = {(trace.meta.job, trace.meta.launch) for trace in asked}
        requests = [Path(dumps.request_path(str(self._traces), *launch)) for launch in launches]
        answers = Path(dumps.answer_path(str(self.folder), 0)).parent
        answers.mkdir()
        alive_since = folder_time(self._traces) - _ALIVE_S
        awaited = {str(trace.meta.rank) for trace in asked if trace.written > alive_since}
        deadline = min(time.monotonic() + _ANSWER_S, self._deadline)
        try:
            for path in requests:
                path.write_bytes(msgspec.json.encode(request))
            while awaited - set(os.listdir(answers)) and time.monotonic() < deadline:
                time.sleep(0.1)
        finally:
            for path in requests:
                path.unlink(missing_ok=True)
        if (answered := len(os.listdir(answers))) < len(traces):
            self.missing["the ranks' dumps"] = f"{answered:,} of {len(traces):,} ranks gave theirs"
