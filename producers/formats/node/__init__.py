"""Files of node facts, which belong to no job."""

from rankwatch.producers.formats.base.format import Reader
from rankwatch.producers.formats.node.kernel_log import KernelLogReader

READERS: tuple[type[Reader], ...] = (KernelLogReader,)
