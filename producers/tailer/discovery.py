"""Finds the files under the followed paths."""

import logging
import os
import stat
from collections.abc import Sequence
from pathlib import Path

log = logging.getLogger(__name__)

MAX_ENTRIES = 131_072

Inode = tuple[int, int]


def inode_of(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


class Discovery:
    """Lists regular files, each once however many names or links lead to it."""

    def __init__(self, paths: Sequence[Path], exclude: Path | None) -> None:
        self._roots = [os.path.abspath(path) for path in paths]
        self._exclude = os.path.abspath(exclude) if exclude else None
        self._troubles: set[str] = set()
        self.entries = 0
        """How many names the last scan looked at."""

    def scan(self) -> dict[Inode, str]:
        files: dict[Inode, str] = {}
        folders: set[Inode] = set()
        troubles: set[str] = set()
        names = list(self._roots)
        for name in names:  # Grows as folders are listed.
            try:
                status = os.stat(name)
                if stat.S_ISREG(status.st_mode):
                    files.setdefault(inode_of(status), name)
                elif stat.S_ISDIR(status.st_mode) and inode_of(status) not in folders:
                    folders.add(inode_of(status))
                    names += self._list(name)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                troubles.add(f"cannot look at {name}: {error.strerror}")
            if len(names) > MAX_ENTRIES:
                del names[MAX_ENTRIES:]
                troubles.add(f"only {MAX_ENTRIES:,} files are followed: give narrower paths")
        for trouble in sorted(troubles - self._troubles):
            log.warning("%s", trouble)
        self._troubles, self.entries = troubles, len(names)
        return files

    def is_container_log(self, path: str) -> bool:
        return False

    def _list(self, folder: str) -> list[str]:
        paths = (os.path.join(folder, name) for name in sorted(os.listdir(folder)))
        return [path for path in paths if path != self._exclude]
