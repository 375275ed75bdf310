import pytest

from rankwatch.producers.replay.clocks import Sample, estimate_offsets
from tests.support.records import EPOCH, collectives, decode, line, meta

BOOT = -EPOCH // 10**9 + 5000


def process(rank, host, start, groups=("world",), name=b"all_reduce"):
    data = meta(rank, start, host=host)
    for group in groups:
        data += line("group", start, group=group, ranks=[0, 1, 2])
        data += collectives([start + 1, start + 2, start + 3], group)
    first, *events = decode(data.replace(b"all_reduce", name))[1]
    sample = Sample(first)
    sample.observe(events)
    return sample


def offsets(*samples):
    return {clock.host: ns / 1e9 for clock, ns in estimate_offsets(samples).items()}


def test_offsets_spread_through_shared_groups_and_count_from_the_median_host():
    found = offsets(process(0, "a", -7, "x"), process(1, "b", 0, "xy"), process(2, "c", 30, "y"))
    assert found == {"a": -7, "b": 0, "c": 30}


def test_a_broadcast_says_nothing_about_clocks():
    samples = process(0, "a", 0, name=b"broadcast"), process(1, "b", 9, name=b"broadcast")
    assert offsets(*samples) == {"a": 0, "b": 0}


def test_a_restart_on_other_hosts_is_not_aligned_onto_the_first_attempt():
    first = process(0, "a", 0), process(1, "b", 2)
    second = process(0, "c", 600), process(1, "d", 603)
    assert offsets(*first, *second) == {"a": 0, "b": 2, "c": 0, "d": 3}


def test_restarts_are_told_apart_under_a_skew_longer_than_the_run():
    samples = [process(0, "a", 0), process(0, "a", 60), process(1, "b", 900), process(1, "b", 960)]
    assert offsets(*samples) == {"a": 0, "b": 900}


@pytest.mark.parametrize(("start", "offset"), [(BOOT, BOOT), (7200, 0)])
def test_without_shared_calls_only_a_boot_time_clock_is_moved(start, offset):
    assert offsets(process(0, "a", 0), process(1, "b", start, ())) == {"a": 0, "b": offset}
