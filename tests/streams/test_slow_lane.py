"""A tenant that floods is read later, whole, and is not taken for hung meanwhile."""

import pytest

from rankwatch.errors import FormatError
from rankwatch.streams.join.joiner import Joiner
from rankwatch.streams.runner.slow_lane import Shares, cursors_in, tenant_of, with_cursors
from rankwatch.units import SECOND
from tests.support.live_job import stuck_job


def test_a_tenant_is_the_signing_namespace_or_else_the_job():
    assert tenant_of("team", b"other/job\0host") == "team/"
    assert tenant_of("*", b"team/job\0host") == "team/job"
    assert tenant_of(None, b"job\0host") == "job"
    assert tenant_of("*", None) is None


@pytest.mark.parametrize(
    ("spent_s", "others", "delay_s", "greedy"),
    [
        (1, ["small"], 3, True),
        (0.1, ["small"], 3, False),
        (1, [], 3, False),
        (1, ["small"], 0, False),
    ],
)
def test_greedy_is_taking_much_while_others_wait(spent_s, others, delay_s, greedy):
    shares = Shares(lambda: delay_s)
    for tenant in others:
        shares.charge(tenant, 0.001)
    shares.charge("big", spent_s)
    assert shares.is_greedy("big") == greedy
    assert not shares.is_greedy("small")


def test_cursors_travel_with_a_snapshot_that_opens_as_before():
    joiner = Joiner()
    joiner.apply(stuck_job(0), 0)
    plain = joiner.snapshot()
    stored = with_cursors(plain, {"team/": 41})

    assert (with_cursors(plain, {}), cursors_in(plain)) == (plain, {})
    assert cursors_in(stored) == {"team/": 41}
    assert Joiner(snapshot=stored).snapshot() == plain
    assert cursors_in(b"\x81\xa1a\x07\0\0\0\x04RWL1") == {"a": 7}
    with pytest.raises(FormatError):
        cursors_in(plain + b"\xc1\0\0\0\x01RWL1")


@pytest.mark.parametrize(("job", "held"), [("team/a", True), ("teams/a", False), ("a", False)])
def test_the_windows_of_a_held_job_go_on_and_say_that_they_are_behind(job, held):
    def behind(second):
        return [w.behind for message in joiner.flush(second * SECOND) for w in message.windows]

    joiner, batch = Joiner(), stuck_job(0)
    batch.job = job
    joiner.apply(batch, 0)
    assert behind(1) == [False, False]
    joiner.hold_back(["team/"])
    assert behind(2) == behind(3) == [True, True] * held
    joiner.hold_back([])
    assert behind(4) == [False, False] * held
    assert behind(5) == []
