"""Answers of NCCL's RAS, which count the collectives that each rank of a job has launched."""

from rankwatch.producers.formats.base.format import Reader
from rankwatch.producers.formats.ras.reader import RasJsonReader, RasReader

READERS: tuple[type[Reader], ...] = (RasJsonReader, RasReader)
