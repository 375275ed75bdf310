"""A job at a tensor-parallel rate of 1,000 calls a second, from its files."""

import msgspec
import pytest

from lab.dense_job import write_job
from rankwatch.batches import Batch, Chunk
from rankwatch.events import Event
from rankwatch.rules import Rules
from rankwatch.streams.detect.judge import Judge
from rankwatch.streams.join.joiner import Joiner
from rankwatch.streams.join.sheets import merged
from rankwatch.units import SECOND
from tests.support.verdicts import analyze

START_NS = 1_700_000_000 * SECOND


@pytest.mark.parametrize("seq", [0, 300, 996, 1500, 2990])
def test_one_wrong_dtype_is_found_wherever_it_falls(tmp_path, seq):
    write_job(tmp_path, 8, 3, 1000, START_NS, odd_call=(5, seq))

    job = analyze(tmp_path)

    (incident,) = job["incidents"]
    assert (incident["kind"], incident["culprits"]) == ("mismatch", [5])
    assert f"#{seq} of group tp" in incident["summary"]
    assert job["uncompared_calls"] == 0


def test_without_one_it_is_quiet_and_whole(tmp_path):
    write_job(tmp_path, 8, 3, 1000, START_NS)

    job = analyze(tmp_path)

    assert (job["state"], job["incidents"], job["uncompared_calls"]) == ("finished", [], 0)
    assert job["spans"] == 8 * (3 * 1000 + 2)


@pytest.mark.parametrize("ranks", [8, 16], ids=["single windows", "sheets"])
def test_on_a_backlog_the_layers_of_the_first_step_are_not_taken_for_steps(tmp_path, ranks):
    write_job(tmp_path, ranks, 6, 200, START_NS)
    decode = msgspec.json.Decoder(Event).decode_lines
    traces = [decode(path.read_bytes()) for path in tmp_path.iterdir()]
    joiner, judge = Joiner(), Judge(lambda _: Rules())
    now_ns = START_NS + 7 * SECOND

    for first in range(1, max(map(len, traces)), 100):
        for trace in traces:
            chunk = Chunk(trace[0], "file", first - 1, trace[first : first + 100])
            assert joiner.apply(Batch("dense", trace[0].host, [chunk]), now_ns) == []
        for message in merged(joiner.flush(now_ns, force=True)):
            judge.apply(message, now_ns)

    assert judge.tick(now_ns) == []
    (report,) = judge.reports(now_ns)
    assert report.status.step_ns == pytest.approx(SECOND, rel=0.1)
