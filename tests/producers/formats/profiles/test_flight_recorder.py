import pickle

import orjson
import pytest

from rankwatch.events import Begin, End, Group, Meta, Timeout
from rankwatch.limits import MAX_GROUPS
from rankwatch.ranks import compress
from tests.support.profiles import MS, begins, dump, entry, saved_forms
from tests.support.records import EPOCH, decode
from tests.support.tailing import Bench
from tests.support.verdicts import analyze, verdicts

PIPELINE = ("7", "PP")
GROUPS = {"0": ("default_pg", [0, 1, 2, 3]), "7": ("PP", [1, 3])}
DUMP = dump([entry(1), entry(2, "nccl:_all_gather_base", done=False)])
FORMS = saved_forms(DUMP) | {f"pickle {n}": pickle.dumps(DUMP, n) for n in (2, 5)}


def read(content, path="rank_1"):
    return decode(pickle.dumps(content, 2), path=path)


@pytest.mark.parametrize("piece", [3, 1 << 20])
@pytest.mark.parametrize("form", FORMS)
def test_unfinished_calls_stay_open_and_prove_a_stall(form, piece):
    decoder, (meta, *events) = decode(FORMS[form], piece, "rank_1")
    first, second = EPOCH + MS, EPOCH + 2 * MS
    assert events == [
        Group(first, "world", [(0, 4, 1)]),
        Begin(first, 0, "coll", "all_reduce", "world", 0, bytes=128, dtype="float"),
        End(first, 0),
        Begin(second, 1, "coll", "all_gather_into_tensor", "world", 1, bytes=128, dtype="float"),
        Timeout(second),
    ]
    assert meta == read(DUMP)[1][0]
    assert (meta.rank, meta.world, meta.gaps, meta.enqueues) == (1, 4, ("history",), True)
    assert decoder.skipped == 0


@pytest.mark.parametrize(
    ("path", "rank"),
    [("_dump_3", 3), ("run9/trace_rank_2.pkl.gz", 2), ("rank1/dump", 1), ("dump_20260101", None)],
)
def test_the_rank_comes_from_the_path(path, rank):
    decoder, events = read(DUMP, path)
    assert (events[0].rank, decoder.skipped) == (rank, rank is None)


def test_the_groups_may_tell_the_rank():
    assert read(dump([], GROUPS | {"8": ("TP", [2, 3])}), "dump")[1][0].rank == 3


@pytest.mark.parametrize(
    "ranks", [[1, 3], [1, 3, 5], [1, 3, 6], [1, 3, 4, 7], [5, 3, 1], [1, 1, 1]]
)
def test_members_keep_their_order_however_they_are_spaced(ranks):
    send = entry(1, f"nccl:send 0->{len(ranks) - 1}", False, PIPELINE)
    events = read(dump([send], {"0": ("", list(range(8))), "7": ("PP", ranks)}))[1]
    assert events[2].ranks == compress(sorted(set(ranks)))
    assert begins(events)[0].peer == ranks[-1]


def test_pending_transfers_are_numbered_by_global_peer_and_direction():
    names = ["send 0->1", "send 0->1", "recv 0<-1", "send 0->1"]
    entries = [entry(5, f"nccl:{n}", not i, PIPELINE, p2p_seq_id=i) for i, n in enumerate(names)]
    assert [(b.cat, b.name, b.peer, b.seq) for b in begins(read(dump(entries, GROUPS))[1])] == [
        ("call", "send", None, None),
        ("p2p", "send", 3, 0),
        ("p2p", "recv", 3, 0),
        ("p2p", "send", 3, 1),
    ]


@pytest.mark.parametrize("done", [True, False])
def test_a_coalesced_batch_has_the_state_of_its_last_entry(done):
    entries = [entry(1, "nccl:send 1->0", False), entry(1, "nccl:recv 1<-2", False)]
    events = read(dump([*entries, entry(1, "nccl:coalesced", done)]))[1]
    assert [begin.name for begin in begins(events)] == ["send", "recv"]
    assert isinstance(events[-1], End if done else Timeout)


def test_a_call_that_nccl_aborted_is_unfinished():
    status = {"0": {"last_enqueued_collective": "2", "last_completed_collective": "1"}}
    entries = [entry(1, state="scheduled"), entry(2, state="scheduled")]
    events = read(dump(entries, pg_status=status))[1]
    assert [type(event) for event in events[2:]] == [Begin, End, Begin, Timeout]


def test_a_damaged_entry_is_a_counted_skip():
    decoder, events = read(dump([entry(1), entry(2, time_created_ns=-5), None]))
    assert (len(begins(events)), decoder.skipped) == (1, 2)
    assert "entry 2" in decoder.problems[0]


@pytest.mark.parametrize(
    ("sizes", "size", "skipped"),
    [
        ([["4", "8"]], 128, 0),
        ([[4.0, 8]], 128, 0),
        ([[]], 4, 0),
        ([[4], [8]], None, 0),
        ([], None, 0),
        (None, None, 0),
        ([[4, "eight"]], None, 1),
        ([[-4, -8]], None, 1),
        ([4, 8], None, 1),
        ("[[4, 8]]", None, 1),
    ],
)
def test_an_edited_size_is_read_or_counted(sizes, size, skipped):
    decoder, events = read(dump([entry(1, input_sizes=sizes)]))
    assert ([begin.bytes for begin in begins(events)], decoder.skipped) == ([size], skipped)
    assert all("input_sizes" in problem for problem in decoder.problems)


def test_an_edited_type_is_read_or_counted():
    decoder, events = read(dump([entry(1, input_dtypes=[" float "]), entry(2, input_dtypes=["x"])]))
    assert [(begin.bytes, begin.dtype) for begin in begins(events)] == [
        (128, "float"),
        (None, None),
    ]
    (problem,) = decoder.problems
    assert problem.endswith("unknown type 'x'")


def test_groups_past_the_limit_are_counted():
    decoder, _ = read(dump([entry(1, group=(str(n), "")) for n in range(1, MAX_GROUPS + 2)]))
    assert decoder.problems == ["rank_1:1: over 1,024 groups: the rest have no known members"]


def test_data_that_holds_itself_is_not_walked():
    loop = []
    loop.append(loop)
    [begin] = begins(read(dump([entry(1, input_sizes=loop, frames=loop)], {"0": ("", loop)}))[1])
    assert begin.bytes is None


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (FORMS["one line"][:-20], "cut short"),
        (FORMS["pickle 2"][:-20], "cut short"),
        (pickle.dumps({"weights": [0.5] * 9}), "not a Flight Recorder dump"),
        (b'{"pg_status": {"0": {"last_enqueued_collective": "4"}}}', "includeCollectives"),
    ],
)
def test_an_unusable_dump_is_refused_with_the_cause(data, reason):
    decoder, events = decode(data)
    assert reason in decoder.rejected
    assert events == []


def save(folder, dumps):
    for rank, content in enumerate(dumps):
        (folder / f"rank_{rank}.json").write_bytes(orjson.dumps(content))
    return folder


def test_a_rank_without_entries_is_named(tmp_path):
    waiting = dump([entry(9, done=False)])
    assert verdicts(save(tmp_path, [waiting, waiting, dump([]), waiting])) == [("hang", [2])]


def test_dumps_are_one_moment_however_long_their_histories_are(tmp_path):
    early = dump([entry(1), entry(2, done=False)])
    late = dump([entry(1), entry(2, done=False, time_created_ns=EPOCH + 60_000 * MS)])
    assert verdicts(save(tmp_path, [early, late, dump([entry(1)]), early])) == [("hang", [2])]


def test_dumps_without_unfinished_calls_are_quiet(tmp_path):
    assert verdicts(save(tmp_path, [dump([entry(1), entry(2)])] * 3 + [dump([entry(1)])])) == []


def gloo(*entries):
    return dump(list(entries), {"": ("", [])})


def test_gloo_without_a_group_table_is_judged_on_the_default_group(tmp_path):
    done, stuck = entry(1, "gloo:all_reduce"), entry(2, "gloo:all_reduce", False)
    assert verdicts(save(tmp_path, [gloo(done, stuck), gloo(done), gloo(done, stuck)])) == [
        ("hang", [1])
    ]


def test_ranks_outside_a_gloo_subgroup_are_not_blamed(tmp_path):
    start = entry(1, "gloo:barrier")
    done, stuck = (entry(n, "gloo:all_reduce", n == 2, ("1", "undefined")) for n in (2, 3))
    outside = gloo(start)
    dumps = [gloo(start, done, stuck), gloo(start, done), outside, outside]
    assert verdicts(save(tmp_path, dumps)) == [("hang", [1])]


def test_the_tailer_sends_a_dump_once_it_stops_growing(tmp_path):
    bench = Bench([save(tmp_path, [DUMP, dump([])])])
    assert not any(chunk.events for chunk in bench.chunks(0))
    metas = {chunk.meta.rank: chunk.meta for chunk in bench.chunks(3)}
    assert isinstance(metas[1], Meta)
    assert isinstance(bench.events[0][-1], Timeout)


@pytest.mark.parametrize(
    ("case", "culprits"),
    [("gpu-error-1st", [12, 14]), ("lock-gil-2nd", [10, 15]), ("gloo-other-op", [2])],
)
def test_recorded_dumps(shared, case, culprits):
    job = analyze(shared / "cases/flight-recorder" / case)
    assert [incident["culprits"] for incident in job["incidents"]] == [culprits]
    assert (job["ranks_seen"], job["skipped_lines"]) == (job["world"], 0)
