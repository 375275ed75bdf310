"""Writes the traces of a job as on GPUs: tensor parallel 8 by data parallel, with enqueued calls.

A healthy step takes about a second, so `calls_per_step` is also a rank's calls a second. As in the
capture, a begin is written at the enqueue, up to 64 calls ahead of the device, and an end at the
poller's next round. The host waits for the gradient norm.
"""

import random
from collections import deque

from rankwatch.units import SECOND

NODE_RANKS = 8
_MS = SECOND // 1000
_RUN_AHEAD = 64
_POLL_NS, _BEAT_NS = 2 * _MS, 500 * _MS
_LAYER = [("tp", "all_gather_into_tensor", 1 << 23), ("tp", "reduce_scatter_tensor", 1 << 26)]
_UPDATE = [
    ("dp", "reduce_scatter_tensor", 1 << 30),
    ("world", "all_reduce", 4),
    ("dp", "all_gather_into_tensor", 1 << 27),
]


class _Rank:
    def __init__(self, folder, rank, world, start_ns, skew_ns):
        self.lines = 0
        self.host_ns = self.device_ns = self._beat_ns = start_ns + rank % NODE_RANKS * _MS
        self._path, self._skew_ns = folder / f"rank{rank}.jsonl", skew_ns
        self._last_id = self._written_id = -1
        self._step_id = None
        self._ends_ns = deque([0] * _RUN_AHEAD, _RUN_AHEAD)
        self._unstarted = deque()
        self._unwritten = []
        node, local = divmod(rank, NODE_RANKS)
        who = f'"rank":{rank},"world":{world},"job":"dense","host":"node-{node}","proc":"p{rank}"'
        self._record("meta", f'"v":1,{who},"device":{local},"enqueues":true')
        for name, (start, stop, step) in {
            "tp": (node * NODE_RANKS, (node + 1) * NODE_RANKS, 1),
            "dp": (local, world, NODE_RANKS),
            "world": (0, world, 1),
        }.items():
            self._record("group", f'"group":"{name}","ranks":[[{start},{stop},{step}]]')

    def enqueue(self, fields, launch_ns, compute_ns):
        """Returns when the device reaches the call."""
        self.host_ns = max(self.host_ns + launch_ns, self._ends_ns[0])
        self.device_ns = max(self.device_ns + compute_ns, self.host_ns)
        self._unstarted.append((self._begin(fields), self.device_ns))
        return self.device_ns

    def end(self, ts):
        fields = f'"id":{self._last_id},"dur_ns":{ts - self.device_ns}'
        self._record("E", fields, ts, written_ns=ts - ts % _POLL_NS + _POLL_NS)
        self.device_ns = ts
        self._ends_ns.append(ts)

    def next_step(self, number):
        if self._step_id is not None:
            self._record("E", f'"id":{self._step_id}')
        self._step_id = self._begin(f'"cat":"step","name":"step","step":{number}')
        self._flush()

    def exit(self):
        self.host_ns = self.device_ns + 2 * _POLL_NS
        self._record("cancel", f'"id":{self._step_id}')
        self._record("exit", '"code":0')
        self._flush()

    def _begin(self, fields):
        self._last_id += 1
        self._record("B", f'"id":{self._last_id},{fields}')
        return self._last_id

    def _record(self, kind, fields, ts=None, written_ns=None):
        line = f'{{"ev":"{kind}","ts":{(ts or self.host_ns) + self._skew_ns},{fields}}}\n'
        begun = self._last_id if kind == "B" else -1
        self._unwritten.append((written_ns or self.host_ns, begun, line))

    def _flush(self):
        """Writes the records that are due on the host, with heartbeats between them."""
        records = sorted(self._unwritten, key=lambda record: record[0])
        self._unwritten = [record for record in records if record[0] > self.host_ns]
        lines = []
        for written_ns, begun, line in records[: len(records) - len(self._unwritten)]:
            while self._beat_ns + _BEAT_NS < written_ns:
                lines.append(self._heartbeat())
            self._written_id = max(self._written_id, begun)
            lines.append(line)
        with self._path.open("a") as file:
            file.writelines(lines)
        self.lines += len(lines)

    def _heartbeat(self):
        self._beat_ns += _BEAT_NS
        while self._unstarted and self._unstarted[0][1] <= self._beat_ns:
            self._unstarted.popleft()
        reached = self._written_id
        if self._unstarted:
            reached = min(reached, self._unstarted[0][0] - 1)
        where = f'"id":{self._written_id},"reached":{reached}'
        return f'{{"ev":"hb","ts":{self._beat_ns + self._skew_ns},{where}}}\n'


def write_job(folder, ranks, steps, calls_per_step, start_ns, slow_rank=None, odd_call=None):
    """Writes `rankN.jsonl` for each rank into an empty folder, and returns the number of lines.

    `slow_rank` computes 30% longer after a third of the steps. `odd_call` is a rank and the number
    of a tensor-parallel call in which it passes another dtype.
    """
    chance, layers = random.Random(1), calls_per_step - len(_UPDATE)
    skews_ns = [chance.randrange(50 * _MS) for _ in range(ranks // NODE_RANKS)]
    job = [_Rank(folder, n, ranks, start_ns, skews_ns[n // NODE_RANKS]) for n in range(ranks)]
    groups = {
        "tp": [range(first, first + NODE_RANKS) for first in range(0, ranks, NODE_RANKS)],
        "dp": [range(local, ranks, NODE_RANKS) for local in range(NODE_RANKS)],
        "world": [range(ranks)],
    }
    calls = [*(_LAYER[at % 2] for at in range(layers)), *_UPDATE]
    seqs, slot_ns = dict.fromkeys(groups, 0), 940 * _MS // layers
    for step in range(steps):
        for group, name, size in calls:
            seq, seqs[group] = seqs[group], seqs[group] + 1
            fields = f'"cat":"coll","name":"{name}","group":"{group}","seq":{seq},"bytes":{size}'
            for members in groups[group]:
                last_ns = 0
                for rank in members:
                    is_odd = group == "tp" and (rank, seq) == odd_call
                    dtype = "float32" if size == 4 or is_odd else "bfloat16"
                    pace = 1.3 if rank == slow_rank and step >= steps // 3 else 1
                    compute_ns = int(slot_ns * pace * (0.78 + 0.04 * chance.random()))
                    entry = f'{fields},"dtype":"{dtype}"'
                    last_ns = max(last_ns, job[rank].enqueue(entry, slot_ns // 3, compute_ns))
                for rank in members:
                    job[rank].end(last_ns + (slot_ns // 5 if group == "tp" else 20 * _MS))
                    if group == "world":
                        job[rank].host_ns = max(job[rank].host_ns, job[rank].device_ns)
        for rank in job:
            rank.next_step(step)
    for rank in job:
        rank.exit()
    return sum(rank.lines for rank in job)
