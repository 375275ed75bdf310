"""A job at a tensor-parallel rate of 1,000 calls a second, from its files."""

import pytest

from lab.dense_job import write_job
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
