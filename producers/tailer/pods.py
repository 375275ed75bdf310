"""The files of many pods on one node: whose each is, and which pods still exist."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rankwatch.producers.tailer.discovery import Discovery, Inode

log = logging.getLogger(__name__)

_NAME = r"[a-z0-9][a-z0-9.-]{0,252}"
# Both match a folder on the way, too. Rotated logs are left out: each is followed as it turns over.
_LOGS = re.compile(rf"({_NAME})_({_NAME})_[0-9a-f-]+(?:/([^/]+)(/\d+\.log)?)?")
_TRACES = re.compile(rf"({_NAME})(?:/({_NAME})(/.+)?)?", re.DOTALL)
# Workers quote the errors of jobs, which must not be taken for their own.
_OUR_CONTAINERS = "rankwatch"


class Pod(NamedTuple):
    namespace: str
    name: str


class PodDiscovery(Discovery):
    """Lists `NAMESPACE/POD/**` and the kubelet's `NAMESPACE_POD_UID/CONTAINER/N.log`."""

    def __init__(self, paths: Sequence[Path], exclude: Path | None, own_pod: str) -> None:
        super().__init__(paths, exclude)
        self._own_pod = own_pod
        self._logging: set[Pod] = set()
        self._tracing: set[Pod] = set()
        self._warned = False

    def scan(self) -> dict[Inode, str]:
        before = self._logging, self._tracing
        self._logging, self._tracing = set(), set()
        found = super().scan()
        if self._troubles:  # A folder that cannot be listed has not gone away.
            self._logging = self._logging or before[0]
            self._tracing |= before[1]
        files = {inode: path for inode, path in found.items() if self.pod_of(path)}
        if len(files) < len(found) and not self._warned:
            self._warned = True
            stray = next(path for inode, path in found.items() if inode not in files)
            log.warning("ignoring files like %s: put a pod's traces under NAMESPACE/POD/", stray)
        return files

    def exists(self, pod: Pod) -> bool:
        """The kubelet removes a pod's logs with the pod, and leaves a host folder as it is."""
        return pod in (self._logging or self._tracing)

    def pod_of(self, path: str) -> Pod | None:
        relative = self._relative(path)
        if (match := _LOGS.fullmatch(relative)) and match[4]:
            return Pod(match[1], match[2])
        if (match := _TRACES.fullmatch(relative)) and match[3]:
            return Pod(match[1], match[2])
        return None

    def is_container_log(self, path: str) -> bool:
        return _LOGS.fullmatch(self._relative(path)) is not None

    def _list(self, folder: str) -> list[str]:
        relative = self._relative(folder)
        if match := _LOGS.fullmatch(relative):
            self._logging.add(Pod(match[1], match[2]))
            if match[2] == self._own_pod or (match[3] or "").startswith(_OUR_CONTAINERS):
                return []
            return [path for path in super()._list(folder) if self.is_container_log(path)]
        if (match := _TRACES.fullmatch(relative)) and match[2]:
            self._tracing.add(Pod(match[1], match[2]))
        return super()._list(folder)

    def _relative(self, path: str) -> str:
        for root in self._roots:
            if path.startswith(prefix := os.path.join(root, "")):
                return path.removeprefix(prefix)
        return ""
