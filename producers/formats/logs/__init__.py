"""Text logs of NCCL, RCCL and PyTorch."""

from rankwatch.producers.formats.base import Reader

READERS: tuple[type[Reader], ...] = ()
