"""A job's output, in which the lines of NCCL, PyTorch, launchers and anything else are mixed."""

import re

from rankwatch.errors import InputError
from rankwatch.producers.formats.base.format import Output, Reader
from rankwatch.producers.formats.logs import launchers, nccl, torch, tracebacks
from rankwatch.producers.formats.logs.endings import Endings
from rankwatch.producers.formats.logs.runs import Runs
from rankwatch.producers.formats.logs.wrapping import Unwrapper, plain

_FREQUENT = (b"NCCL", b"[nranks=", b"\xa0")
"""The last is part of a no-break space, which a pasted log may have in place of any space."""
_WORDS = (
    *(b"Error", b"Traceback (most recent call", b"Exception", b"Fatal Python error", b"what():"),
    *(b"Memory access fault by GPU", b"heartbeat", b"monitoredBarrier", b"CollectiveFingerPrint"),
    *(b" signal", b"failed (exitcode", b"Setting OMP_NUM_THREADS", b"will restart worker group"),
    *(b":sigkill_handler]", b"WORLD INFO DICT", b"node running low on memory"),
    *(b"srun: error", b"CANCELLED AT", b"kill event", b"exceeded memory limit"),
    *(b"Child process with PID", b": line "),
    *(b"MPI_ABORT was invoked", b"BAD TERMINATION OF ONE", b"exited with non-zero status"),
)
"""Each message that is read has one of these, or closely follows a line that has. Every word costs
a pass over the file, and a long one costs less."""
_BODY_WORDS = (b'File "', b"  : ")
"""A file that starts within a traceback or torchrun's summary shows only these."""
_HINT = re.compile(b"|".join(map(re.escape, _FREQUENT + _WORDS + _BODY_WORDS)))
_OPENS = re.compile(b"|".join(map(re.escape, (b"GroupNCCL", *_WORDS))).decode())
_FOLLOWING_LINES = 40
_OPENING_LINES = 5000
"""These are all read, for the ranks that their prefixes show."""


class LogReader(Reader):
    name = "nccl or torch log"
    preamble = True
    markers = (*Reader.markers, b"]: Traceback (most", b"/torch/", b"slurmstepd", b"srun: error")

    def __init__(self, out: Output) -> None:
        super().__init__(out)
        self._unwrapper = Unwrapper(out)
        self._runs = Runs(out)
        self._nccl = nccl.NcclLog(out)
        self._torch = torch.TorchLog(out, self._runs)
        self._endings = Endings(out, self._runs)
        self._read_until: int | None = None
        self._last_line = 0

    @staticmethod
    def recognises(line: bytes) -> bool:
        if not _HINT.search(line):
            return False
        text = plain(line.decode(errors="replace"))
        if nccl.recognises(text) or torch.recognises(text):
            return True
        if text.startswith("{") and not text.startswith('{"log":'):
            return False  # A record of another format may quote an error.
        return tracebacks.recognises(text) or launchers.report_in(text) is not None

    def read(self, block: bytes, line: int, count: int) -> None:
        self._last_line = line + count - 1
        if self._read_until is None:
            self._read_until = line + _OPENING_LINES
        if self._unwrapper.is_wrapped or line <= self._read_until:
            self._read_block(block, line)
        elif starts := [at for word in _FREQUENT + _WORDS if (at := block.find(word)) >= 0]:
            # Most of a long log is the program's own output, and is never split into lines.
            start = block.rfind(b"\n", 0, min(starts)) + 1
            self._read_block(block[start:], line + block.count(b"\n", 0, start))

    def _read_block(self, block: bytes, line: int) -> None:
        for number, text in self._unwrapper.lines(block, line):
            self._read_line(number, text)

    def finish(self) -> None:
        for number, text in self._unwrapper.flush():
            self._read_line(number, text)
        self._torch.finish()
        self._endings.finish(self._last_line)
        self._runs.flush()
        if self._nccl.told or self._runs.told or self._out.skipped:
            return
        if error := self._endings.last_unconfirmed:
            raise InputError(
                "a log in which no launcher reports a failure, so there is nothing to judge. It "
                f"goes on after its last error, which may have been caught (line {error.line}): "
                f"{error.text}"
            )
        raise InputError(
            "a log with no call between ranks and no error, so there is nothing to judge: give "
            "the job's stderr too, or for calls, run the job with NCCL_DEBUG=INFO and "
            "NCCL_DEBUG_SUBSYS=INIT,COLL"
        )

    def _read_line(self, number: int, text: str) -> None:
        until = self._read_until or 0
        self._nccl.read(number, text)
        if " NCCL INFO " in text and " nranks " not in text and "[rank" not in text:
            return
        goes_on = number <= until and ('File "' in text or "  : " in text)
        if goes_on or _OPENS.search(text):
            self._read_until = max(until, number + _FOLLOWING_LINES)
        elif number > until and "NCCL" not in text:
            return
        self._torch.read(number, text)
        self._endings.read(number, text)
