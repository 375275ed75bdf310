"""The saved position of a tailer."""

import logging
import os
from pathlib import Path

import msgspec

from rankwatch.events import Count, Event

log = logging.getLogger(__name__)

VERSION = 1


class Checkpoint(msgspec.Struct):
    """Counts events, not bytes, so it holds for a file that was renamed, copied or compressed."""

    v: int = VERSION
    sent: dict[str, Count] = {}
    """By `Chunk.file`, how many events have been handed out. Also each process's next span id."""
    seeds: dict[str, list[Event]] = {}
    """By path, the meta and groups of its writer, which a truncation takes away."""


class CheckpointFile:
    """Never fails: without a checkpoint, files are sent again and the workers drop the repeats."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "checkpoint.json"
        self._saved: Checkpoint | None = None
        self._warned = False

    def load(self) -> Checkpoint:
        try:
            checkpoint = msgspec.json.decode(self._path.read_bytes(), type=Checkpoint)
            if checkpoint.v == VERSION:
                return checkpoint
            reason = f"it has version {checkpoint.v}, and this release reads {VERSION}"
        except (FileNotFoundError, NotADirectoryError):
            return Checkpoint()
        except (OSError, ValueError, RecursionError) as error:
            reason = str(error)
        log.warning("cannot use %s (%s): sending every file from its start", self._path, reason)
        return Checkpoint()

    def save(self, checkpoint: Checkpoint) -> None:
        if checkpoint == self._saved:
            return
        try:
            self._write(msgspec.json.encode(checkpoint))
            self._saved = checkpoint
        except OSError as error:
            if not self._warned:
                log.warning(
                    "cannot save the position in %s (%s), so a restart will send every file "
                    "again: choose another --state-dir",
                    self._path.parent,
                    error.strerror,
                )
            self._warned = True

    def _write(self, content: bytes) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_suffix(f".{os.getpid()}.tmp")
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
