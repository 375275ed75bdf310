"""A plain join of one process's events, written for reading. It shares no code with the product.

It knows lost and repeated lines, and nothing of steps, limits or lines that come out of order.
"""

from collections import defaultdict

from rankwatch.events import Begin, End

SIZES_MUST_AGREE = {"all_reduce", "broadcast", "reduce", "reduce_scatter"}
SIZES_MUST_AGREE |= {"reduce_scatter_tensor", "all_gather_into_tensor"}


def lane_of(call):
    return ("coll", call.group, None) if call.cat == "coll" else (call.name, call.group, call.peer)


class ReferenceJoin:
    def __init__(self, events):
        self.begins, self.pairs = {}, {}
        for event in events:
            if type(event) is Begin:
                self.begins.setdefault(event.id, event)
            elif type(event) is End and event.id in self.begins:
                self.pairs.setdefault(event.id, (self.begins[event.id], event))
        self.calls = [begin for begin in self.begins.values() if begin.seq is not None]

    def operations(self):
        """Count, total time and longest time, by name."""
        times = defaultdict(list)
        for begin, end in self.pairs.values():
            times[begin.name].append(max(end.ts - self._start(begin, end), 0))
        return {name: (len(took), sum(took), max(took)) for name, took in times.items()}

    def lanes(self):
        """How many calls each lane has entered, and done."""
        lanes = {}
        for call in self.calls:
            entered, done = lanes.get(lane_of(call), (call.seq, call.seq))
            succeeded = call.id in self.pairs and self.pairs[call.id][1].error is None
            lanes[lane_of(call)] = (
                max(entered, call.seq + 1),
                max(done, call.seq + 1) if succeeded else done,
            )
        return lanes

    def signatures(self):
        """What was called at each position of each group."""
        return {
            (c.group, c.seq): (c.name, c.bytes if c.name in SIZES_MUST_AGREE else None, c.dtype)
            for c in self.calls
            if c.cat == "coll"
        }

    def waiting_ns(self, from_ns, until_ns):
        """The time inside the calls that ended in that stretch, with overlaps counted once."""
        spans = sorted(
            (self._start(begin, end), end.ts)
            for begin, end in self.pairs.values()
            if begin.seq is not None and end.error is None and from_ns < end.ts <= until_ns
        )
        total_ns, covered_ns = 0, from_ns
        for start_ns, end_ns in spans:
            total_ns += max(end_ns - max(start_ns, covered_ns), 0)
            covered_ns = max(covered_ns, end_ns)
        return total_ns

    @staticmethod
    def _start(begin, end):
        return begin.ts if end.dur_ns is None else end.ts - end.dur_ns
