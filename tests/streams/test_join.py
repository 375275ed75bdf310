import random

from msgspec.structs import replace

from rankwatch.batches import Batch, Chunk, Origin
from rankwatch.events import Begin, Cancel, End, Heartbeat, Meta
from rankwatch.limits import MAX_OPEN_SPANS
from rankwatch.streams.join.joiner import Joiner

META = Meta(0, 1, 0, host="h")


def call(span, ts, seq, group="g", name="all_reduce"):
    return Begin(ts, span, "coll", name, group=group, seq=seq)


def step(span, ts, number):
    return Begin(ts, span, "step", "step", step=number)


def window(*chunks):
    """The window after `chunks`, each a list of events or `(first, events)`."""
    joiner, sent = Joiner(), 0
    for chunk in chunks:
        first, events = chunk if isinstance(chunk, tuple) else (sent, chunk)
        joiner.apply(Batch("job", "h", [Chunk(META, "file", first, events)]), 0)
        sent = first + len(events)
    return joiner.flush(0, force=True)[0].windows[0]


def test_repeated_and_reordered_lines_count_each_span_once():
    first, second = call(0, 1, 0), call(1, 3, 1)
    result = window([first, first, End(2, 0), End(2, 0), first, End(4, 1), second, End(4, 1)])
    assert (result.spans, result.open_spans, result.lost) == (2, 0, 0)


def test_overlapping_chunks_of_two_tailers_count_once():
    events = [e for i in range(4) for e in (call(i, 2 * i, i), End(2 * i + 1, i))]
    assert window((0, events[:5]), (0, events[:2]), (2, events[2:])).spans == 4


def test_a_call_has_lost_its_end_once_a_later_one_of_its_group_completes():
    assert window([call(0, 1, 0), call(1, 2, 1), End(3, 1)]).calls == []


def test_steps_that_pass_a_span_by_set_it_aside_and_its_late_end_still_counts():
    events = [Begin(0, 0, "phase", "checkpoint")]
    events += [e for i in (1, 2, 3) for e in (step(i, 10 * i, i), End(10 * i + 9, i))]
    assert (window(events).phases, window(events).open_spans) == ([], 0)
    assert window([*events, End(50, 0)]).spans == 4


def test_overlapping_calls_count_once_as_waiting():
    events = [step(0, 0, 0), call(1, 10, 0), call(2, 20, 0, "h"), End(30, 2)]
    events += [call(3, 40, 1, "h"), End(50, 3), End(60, 1), End(100, 0)]
    (mark,) = window(events).marks
    assert (mark.wall_ns, mark.wait_ns, mark.lane_waits) == (100, 50, [50, 20])


def test_a_step_ends_when_the_device_has_run_its_calls():
    enqueued = [step(0, 0, 0), call(1, 1, 0), End(2, 0), step(2, 2, 1), call(3, 3, 1), End(4, 2)]
    assert window(enqueued).marks == []
    marks = window([*enqueued, End(100, 1, dur_ns=10), End(200, 3, dur_ns=30)]).marks
    assert [(mark.index, mark.own_ns, mark.wait_ns) for mark in marks] == [(0, 90, 10), (1, 70, 30)]


def test_a_job_without_steps_is_marked_by_the_repeats_of_its_calls():
    events, now, seqs = [], 0, {"tp": 0, "dp": 0}
    for _ in range(8):
        for group, compute in [("tp", 10)] * 6 + [("tp", 20)] * 6 + [("dp", 50)] * 2:
            now += compute
            span = len(events) // 2
            events += [call(span, now, seqs[group], group), End(now + 1, span)]
            seqs[group] += 1
    marks = window(events).marks[-3:]
    assert [(mark.wall_ns, mark.lane_calls) for mark in marks] == [(280, [12, 2])] * 3


def test_a_heartbeat_reveals_a_lost_begin():
    assert window([call(0, 1, 0), End(2, 0), Heartbeat(9, id=1)]).unseen_begin
    assert not window([call(0, 1, 0), End(2, 0), Heartbeat(9, id=0)]).unseen_begin


def test_open_spans_are_bounded_and_the_oldest_are_kept():
    result = window([call(i, i, i) for i in range(MAX_OPEN_SPANS + 5)])
    assert (result.open_spans, result.dropped) == (MAX_OPEN_SPANS, 5)
    assert result.calls[0].begin.seq == 0


def test_pods_that_share_a_host_name_keep_their_own_origin_and_goodbye():
    joiner = Joiner()
    for rank, pod in enumerate("ab"):
        chunk = Chunk(Meta(0, 1, rank, host="h"), "file", 0)
        joiner.apply(Batch("job", "h", [chunk], origin=Origin(pod=pod), goodbye=pod == "a"), 0)
    sent = [(m.origin.pod, m.goodbye, m.windows[0].meta.rank) for m in joiner.flush(0, force=True)]
    assert sent == [("a", True, 0), ("b", False, 1)]


def test_a_device_may_be_held_by_a_call_whose_begin_was_lost():
    events = [call(0, 1, 0), End(2, 0), call(2, 3, 0, "h"), End(4, 2), call(3, 5, 1, "h")]
    beat = Heartbeat(9, id=3, reached=2)
    assert window([*events, beat]).unseen_begin
    assert not window([*events, End(6, 1), beat]).unseen_begin


def test_windows_give_each_calls_signature_however_many_there_are():
    dice, joiner, sizes, sent = random.Random(0), Joiner(), [], 0
    for turn in range(40):
        events = []
        for _ in range(dice.randrange(1, 20)):
            seq = len(sizes)
            sizes.append(dice.choice([4, 4, turn, seq]))
            events += [End(seq, seq - 2), replace(call(seq, seq, seq), bytes=sizes[-1])][seq < 2 :]
        joiner.apply(Batch("job", "h", [Chunk(META, "file", sent, events)]), 0)
        sent += len(events)
        (lane,) = joiner.flush(0, force=True)[0].windows[0].lanes
        assert [lane.signatures[code][1] for code in lane.calls] == sizes[-len(lane.calls) :]
        assert len(lane.calls) >= len(events) / 2
        assert len(lane.signatures) <= max(len(lane.calls), 8)


def test_a_span_that_is_only_timed_stays_open_through_any_number_of_steps():
    events = [Begin(0, 0, "call", "train")]
    events += [Begin(1, i, "phase", "data") for i in range(1, 300)]  # Their ends are lost.
    events += [e for i in (300, 301, 302) for e in (step(i, 10 * i, i), End(10 * i + 9, i))]
    assert (window(events).open_spans, window(events).dropped) == (1, 0)
    ended, cancelled = window([*events, End(7000, 0)]), window([*events, Cancel(7000, 0)])
    assert (ended.open_spans, ended.operations["train"]) == (0, (1, 7000, 7000))
    assert (cancelled.open_spans, "train" in cancelled.operations) == (0, False)
