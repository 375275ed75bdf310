"""Text logs of NCCL, RCCL and PyTorch."""

from rankwatch.producers.formats.base.format import Reader
from rankwatch.producers.formats.logs.reader import LogReader

READERS: tuple[type[Reader], ...] = (LogReader,)
