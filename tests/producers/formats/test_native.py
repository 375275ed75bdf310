import pytest

from rankwatch.events import Group, Heartbeat, Meta
from tests.support.records import at, beats, decode, line, meta


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (line("B", id=0, cat="coll", name="all_reduce", seq=0), "`group` and `seq`"),
        (line("B", id=0, cat="coll", name="all_reduce", group="g"), "`group` and `seq`"),
        (line("B", id=0, cat="p2p", name="send", seq=0), "`peer`"),
        (line("B", id=0, cat="p2p", name="isend", peer=1, seq=0), "`send` or `recv`"),
        (line("E"), "`id`"),
        (line("E", id="7"), "got `str` - at `id`"),
        (line("group", group="g", ranks=[[0, 10**12, 1]]), "bad record"),
        (line("group", group="g", ranks=[[0, 8, 0]]), "bad record"),
        (line("group", group="g", ranks=[-1]), "bad record"),
        (b'{"ev":"off","ts":1,"reason":"\xff"}\n', "JSON"),
        (b'{"ev":"hb","ts":1,"x":' + b"[" * 100_000 + b"\n", "JSON"),
        (b"[1]\n", "JSON"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_bad_line_costs_only_itself(bad, reason):
    decoder, events = decode(meta() + beats(1) + bad + beats(2))
    assert events[1:] == [Heartbeat(at(1)), Heartbeat(at(2))]
    [problem] = decoder.problems
    assert problem.startswith("t:3: ")
    assert reason in problem


def test_what_is_unknown_is_no_skip():
    data = meta(source="mine") + line("stack") + line("hb", x=1) + line("B", id=0, cat="x", name="")
    decoder, events = decode(data)
    assert (len(events), decoder.skipped, events[0].source) == (3, 0, "native")


@pytest.mark.parametrize("bad", [meta(None), meta(8, world=8), meta("one")])
def test_records_after_a_bad_meta_are_not_given_to_the_process_before(bad):
    decoder, events = decode(meta() + bad + beats(1) + meta(2) + beats(2))
    assert [type(event) for event in events] == [Meta, Meta, Heartbeat]
    assert decoder.skipped == 2


def test_records_before_any_meta_are_skips():
    decoder, events = decode(beats(1, 2) + meta())
    assert (decoder.format, decoder.skipped, len(events)) == ("native", 2, 1)


@pytest.mark.parametrize("newer", [meta(v=2), b'{"ev":"meta","v":2,"ts":"noon"}\n'])
def test_a_newer_version_is_rejected_with_a_remedy(newer):
    decoder, events = decode(newer + beats(1))
    assert events == []
    assert "upgrade rankwatch" in decoder.rejected


def test_a_file_truncated_in_place_continues_its_process():
    standing = [Meta(1, 1, rank=4), Group(2, "g", [(0, 8, 2)])]
    assert decode(b"\0" * 40 + beats(1), standing=standing)[1] == [*standing, Heartbeat(at(1))]
    assert decode(meta(5) + beats(1), standing=standing)[1] == decode(meta(5) + beats(1))[1]


def test_ranges_of_ranks_stay_ranges():
    _, events = decode(meta() + line("group", group="g", ranks=[1, [2, 16384, 2]]))
    assert events[1] == Group(at(0), "g", [1, (2, 16384, 2)])
