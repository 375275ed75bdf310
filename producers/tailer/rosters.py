"""A tailer's rosters: one for all its files, or one for each pod of a node."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from rankwatch.batches import Origin
from rankwatch.producers.identity import Identity
from rankwatch.producers.tailer.pods import Pod, PodDiscovery
from rankwatch.producers.tailer.roster import Roster


class Rosters:
    def __init__(self, identity: Identity, pods: PodDiscovery | None, sent: dict[str, int]) -> None:
        self._identity = identity
        self._pods = pods
        self._rosters: dict[Pod | None, Roster] = {}
        self._sent_before: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for key, count in sent.items():
            prefix, slash, part = key.rpartition("/")
            self._sent_before[prefix + slash][part] = count
        if pods is None:
            self.of("")

    def __iter__(self) -> Iterator[Roster]:
        """Over a copy, since the thread that sends heartbeats goes through it too."""
        return iter(list(self._rosters.values()))

    def of(self, path: str) -> Roster:
        pod = self._pods.pod_of(path) if self._pods else None
        if pod not in self._rosters:
            identity = self._identity
            if pod:
                origin = Origin(identity.origin.node, pod.name, pod.namespace)
                identity = Identity(origin, identity.fixed_job, all_files_are_local=True)
            self._rosters[pod] = Roster(identity, self._sent_before.pop(_prefix(pod), {}))
        return self._rosters[pod]

    def review(self, with_files: Iterable[Roster]) -> None:
        """Notes which pods have gone, and forgets those of which nothing is left."""
        if self._pods is None:
            return
        in_use = set(with_files)
        self._rosters = {
            pod: roster
            for pod, roster in self._rosters.items()
            if roster in in_use or roster.processes
        }
        for pod, roster in self._rosters.items():
            roster.gone = pod is not None and not self._pods.exists(pod)

    def sent(self) -> dict[str, int]:
        # Logs of two pods may begin alike, and so have parts of the same name.
        return {
            _prefix(pod) + part: count
            for pod, roster in self._rosters.items()
            for part, count in roster.sent().items()
        }


def _prefix(pod: Pod | None) -> str:
    return f"{pod.namespace}/{pod.name}/" if pod else ""
