"""The tailer: shares each poll's budget among the files, and sums up what it saw."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from rankwatch.batches import Batch, Skips
from rankwatch.producers.identity import Identity
from rankwatch.producers.tailer.checkpoint import Checkpoint, CheckpointFile
from rankwatch.producers.tailer.discovery import Discovery
from rankwatch.producers.tailer.files import Files
from rankwatch.producers.tailer.placeholder import Placeholder
from rankwatch.producers.tailer.pods import PodDiscovery
from rankwatch.producers.tailer.roster import Roster
from rankwatch.producers.tailer.rosters import Rosters
from rankwatch.producers.tailer.trace import Trace
from rankwatch.producers.tailer.volume import Volume
from rankwatch.producers.tailer.writer import Sight, Writer

POLL_BYTES = 2 << 20
_LEAST_SHARE_BYTES = 16 << 10
_NEW_FILES_PER_POLL = 512


class Tailer:
    """Follows files and folders, which need not exist yet.

    One thread at a time may use it, except for `standstill` and `save`.

    With a `volume`, it is a pod's sidecar. With `per_pod`, each file belongs to the pod that its
    path names.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        *,
        identity: Identity | None = None,
        volume: Volume | None = None,
        per_pod: bool = False,
        state_dir: Path | None = None,
        clock: Callable[[], int] = time.monotonic_ns,
    ) -> None:
        self.behind = False
        """The last poll ran out of budget: poll again at once."""
        self._clock = clock
        self._store = CheckpointFile(state_dir) if state_dir else None
        saved = self._store.load() if self._store else Checkpoint()
        identity = identity or Identity()
        pods = PodDiscovery(paths, state_dir, identity.host) if per_pod else None
        self._rosters = Rosters(identity, pods, saved.sent)
        self._files = Files(pods or Discovery(paths, state_dir), self._rosters, saved.seeds, clock)
        self._volume = volume
        self._placeholder = Placeholder(identity) if volume else None

    def poll(self, gather: bool = False) -> list[Batch]:
        """What is new, and the heartbeats that are due. Blocks on the disk; its work is bounded.

        With `gather`, mere progress waits for the host's next heartbeat. The workers sum a host up
        no more often than that, and a long batch costs them little more than a short one.
        """
        return self._poll(goodbye=False, gather=gather)

    def goodbye(self) -> list[Batch]:
        """A last poll, which tells every job and host that the producer was told to stop."""
        return self._poll(goodbye=True)

    def hold(self) -> None:
        """Instead of a poll, while batches cannot be taken.

        Opens new files, so that a rotation cannot take them away, and lets go of deleted ones.
        """
        self._settle()
        self._files.refresh()
        self._locate()
        self._tell_volume()

    def standstill(self, goodbye: bool = False) -> list[Batch]:
        """Heartbeats that say `behind`, for another thread to send while a poll is blocked."""
        return [batch for roster in self._rosters for batch in roster.standstill(goodbye)]

    def checkpoint(self) -> Checkpoint:
        """The position after every batch returned so far. Save it once those are delivered."""
        return Checkpoint(sent=self._rosters.sent(), seeds=self._files.seeds())

    def save(self, checkpoint: Checkpoint) -> None:
        if self._store:
            self._store.save(checkpoint)

    def close(self) -> None:
        self._files.close()

    def _poll(self, goodbye: bool, gather: bool = False) -> list[Batch]:
        self._settle()
        self._files.refresh()
        self._rosters.review(trace.roster for trace in self._files)
        located = self._locate()
        self.behind = self._read(located) or not located
        now_ns = self._clock()
        self._survey(now_ns, located)
        self._tell_volume()
        skips: defaultdict[Roster, list[tuple[Writer, Skips]]] = defaultdict(list)
        for trace in self._files:
            if skipped := trace.skips():
                skips[trace.roster].append(skipped)
        batches = [b for r in self._rosters for b in r.batches(now_ns, skips[r], goodbye, gather)]
        if self._placeholder:
            has_ranks = any(roster.has_ranks for roster in self._rosters)
            batches += self._placeholder.batches(now_ns, has_ranks, goodbye)
        return batches

    def _settle(self) -> None:
        for roster in self._rosters:
            roster.settle()

    def _tell_volume(self) -> None:
        if self._volume:
            self._volume.positions = {trace.reader.inode: trace.position for trace in self._files}

    def _locate(self) -> bool:
        """Finds the place of each new file, and says whether it got through them all."""
        room = _NEW_FILES_PER_POLL
        for trace in self._files:
            if trace.needs_place and not trace.failed:
                if not trace.placed_size:
                    room -= 1
                if room < 0:
                    return False
                trace.locate()
                self._files.used(trace)
                if trace.place.meta:
                    trace.roster.notice(trace.place.meta)
        return True

    def _read(self, located: bool) -> bool:
        """Shares the budget among ranks, the longest unserved first. Says whether it ran out."""
        series: defaultdict[object, list[Trace]] = defaultdict(list)
        for trace in self._files:
            # Begin no file until all are located: an unlocated one may hold earlier events.
            if trace.has_work and (located or trace.reader.offset):
                series[trace.roster, trace.place.series].append(trace)
        budget, cut_short = POLL_BYTES, False
        queue = sorted(series.values(), key=lambda traces: max(trace.served_ns for trace in traces))
        for index, traces in enumerate(queue):
            share = min(budget, max(_LEAST_SHARE_BYTES, budget // (len(queue) - index)))
            cost = self._read_series(traces, share)
            budget = max(0, budget - cost)
            cut_short |= cost >= share and any(trace.has_work for trace in traces)
        return cut_short

    def _read_series(self, traces: list[Trace], share: int) -> int:
        cost = 0
        for trace in sorted(traces, key=lambda trace: trace.place.opened_ts):
            if trace.place.meta:  # Even with no share left, so that it is reported as behind.
                trace.roster.process(trace.place.meta, self._clock())
            if cost < share:
                cost += trace.read(share - cost)
                self._files.used(trace)
            if trace.has_work:
                break
        return cost

    def _survey(self, now_ns: int, located: bool) -> None:
        """Tells each process how far its files have been read."""
        traces_of: defaultdict[tuple[Roster, str], list[Trace]] = defaultdict(list)
        for trace in self._files:
            trace.report(now_ns)
            for name in trace.processes:
                traces_of[trace.roster, name].append(trace)
        for (roster, name), traces in traces_of.items():
            if process := roster.processes.get(name):
                process.seen_ns = now_ns
                process.sight = Sight(
                    behind=not located or any(trace.behind for trace in traces),
                    age_ns=min(trace.reader.age_ns for trace in traces),
                    # Since then, the process may have gone on in a file that is not yet found.
                    looked_ns=self._files.scanned_ns,
                )
                process.forget_parts(part for trace in traces for part in trace.parts)
        if located and all(trace.drained for trace in self._files):
            for roster in self._rosters:
                roster.caught_up()
