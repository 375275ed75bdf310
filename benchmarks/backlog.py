"""Long traces for benchmarks, made by repeating the steps of a recorded job.

The recording has 8 ranks in tensor, pipeline and data parallel groups. Rank 5 turns slow at step
72 of 160, so each round holds one straggler, which recovers as the next round begins.
"""

import gzip
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import orjson

RECORDING = Path(__file__).resolve().parent.parent / "tests" / "data" / "slow30-3d"

Record = dict[str, Any]
Shape = Literal["blocking calls", "no step spans"]


class _Rank:
    """One recorded file, cut into what precedes the steps, the steps, and what follows."""

    def __init__(self, path: Path, shape: Shape) -> None:
        self.name = path.name.removesuffix(".gz")
        records = [orjson.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
        steps = [record for record in records if record.get("cat") == "step"]
        first = records.index(steps[0])
        last = max(i for i, record in enumerate(records) if record.get("id") == steps[-1]["id"])
        self.head = records[:first]
        self.body = records[first : last + 1]
        self.tail = records[last + 1 :]
        self._steps = len(steps)
        self._spans = sum(record["ev"] == "B" for record in self.body)
        self._calls = Counter(_lane(record) for record in self.body if "seq" in record)
        if shape == "no step spans":
            for step in steps:
                step["cat"] = "call"  # Only timed, so that the ids stay as they are.

    def records(self, rounds: int, round_ns: int, shift_ns: int) -> Iterator[Record]:
        for record in self.head:
            yield self._moved(record, 0, shift_ns)
        for turn in range(rounds):
            for record in self.body:
                if turn == 0 or record["ev"] != "group":
                    yield self._moved(record, turn, shift_ns + turn * round_ns)
        for record in self.tail:
            yield self._moved(record, rounds - 1, shift_ns + (rounds - 1) * round_ns)

    def _moved(self, record: Record, turn: int, later_ns: int) -> Record:
        moved = record | {"ts": record["ts"] + later_ns}
        if "id" in record:
            moved["id"] += turn * self._spans
        if "seq" in record:
            moved["seq"] += turn * self._calls[_lane(record)]
        if "step" in record:
            moved["step"] += turn * self._steps
        return moved


def _lane(call: Record) -> tuple[object, ...]:
    direction = call["name"] if call["cat"] == "p2p" else None
    return call.get("group"), call.get("peer"), direction


def write_backlog(
    folder: Path, lines: int, end_ns: int | None = None, shape: Shape = "blocking calls"
) -> int:
    """Write a trace per rank into `folder`, and return their lines: `lines` in whole rounds.

    With `end_ns`, times are moved so that the job ends then.
    """
    ranks = [_Rank(path, shape) for path in sorted(RECORDING.glob("*.jsonl.gz"))]
    rounds = max(1, math.ceil(lines / sum(len(rank.body) for rank in ranks)))
    round_ns = max(rank.body[-1]["ts"] - rank.body[0]["ts"] for rank in ranks) + 1
    last_ns = max(rank.tail[-1]["ts"] for rank in ranks) + (rounds - 1) * round_ns
    shift_ns = 0 if end_ns is None else end_ns - last_ns
    written = 0
    for rank in ranks:
        with (folder / rank.name).open("wb") as file:
            for record in rank.records(rounds, round_ns, shift_ns):
                file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))
                written += 1
    return written
