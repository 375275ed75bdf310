"""A job's output, in which lines of NCCL, of PyTorch and of anything else are mixed."""

import re

from rankwatch.errors import InputError
from rankwatch.producers.formats.base.format import Output, Reader
from rankwatch.producers.formats.logs import nccl, torch
from rankwatch.producers.formats.logs.wrapping import Unwrapper, plain

_HINT = re.compile(rb"NCCL|CollectiveFinger|  : |\xc2\xa0")


class LogReader(Reader):
    name = "nccl or torch log"
    preamble = True

    def __init__(self, out: Output) -> None:
        super().__init__(out)
        self._unwrapper = Unwrapper(out)
        self._nccl = nccl.NcclLog(out)
        self._torch = torch.TorchLog(out)

    @staticmethod
    def recognises(line: bytes) -> bool:
        if not _HINT.search(line):
            return False
        text = plain(line.decode(errors="replace"))
        return nccl.recognises(text) or torch.recognises(text)

    def read(self, block: bytes, line: int, count: int) -> None:
        for number, text in self._unwrapper.lines(block, line):
            self._read_line(number, text)

    def finish(self) -> None:
        for number, text in self._unwrapper.flush():
            self._read_line(number, text)
        if not (self._nccl.told or self._torch.told or self._out.skipped):
            raise InputError(
                "a log with no call between ranks and no error: for calls, run the job with "
                "NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,COLL"
            )

    def _read_line(self, number: int, text: str) -> None:
        self._nccl.read(number, text)
        self._torch.read(number, text)
