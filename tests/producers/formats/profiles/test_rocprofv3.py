import gzip
from pathlib import Path

import pytest

from rankwatch.events import Begin, End, Meta
from rankwatch.producers.formats.decoder import Decoder
from tests.support.records import decode

CSV = b"""\
"Domain","Function","Process_Id","Thread_Id","Correlation_Id","Start_Timestamp","End_Timestamp"
"RCCL_API","ncclCommGetAsyncError",41,41,8,1100,1200
"RCCL_API","ncclAllReduce",41,41,7,1000,1500
"RCCL_API","ncclGroupEnd",41,41,9,1500,1500
"""
EVENTS = [
    Meta(1000, 1, pid=41, source="rocprofv3", gaps=("begins",)),
    Begin(1000, 0, "call", "ncclAllReduce"),
    Begin(1100, 1, "call", "ncclCommGetAsyncError"),
    End(1200, 1),
    End(1500, 0),
    Begin(1500, 2, "call", "ncclGroupEnd"),
    End(1500, 2),
]
FORMS = {
    "clean": CSV,
    "semicolons": CSV.replace(b",", b";"),
    "tabs": CSV.replace(b",", b"\t").replace(b'"', b""),
    "title and blank rows": b"Run 7,,\n\n" + CSV.replace(b"\n", b"\r\n,,,,,,\r\n"),
    "letter case": CSV.replace(b"Domain", b"DOMAIN").replace(b"Start_T", b"start t"),
    "leading column": b"".join(b"Guid," + row for row in CSV.splitlines(keepends=True)),
    "grouped digits": CSV.replace(b"1100", b'"1,100"').replace(b"1200", b"1200.0"),
    "other domains": CSV + b'"HIP_RUNTIME_API","hipMalloc",41,41,1,5,6\n',
    "colour codes": CSV.replace(b"ncclAllReduce", b"\x1b[1;31mncclAllReduce\x1b[0m"),
    "gzip": gzip.compress(CSV),
}


@pytest.mark.parametrize("form", FORMS)
def test_rows_become_spans_in_time_order(form):
    decoder, events = decode(FORMS[form], 5)
    assert (events, decoder.skipped) == (EVENTS, 0)


def test_nothing_comes_before_the_file_is_complete():
    decoder = Decoder(Path("t"))
    assert (decoder.feed(CSV), decoder.format, decoder.whole) == ([], "rocprofv3", True)


@pytest.mark.parametrize("rest", [b"", b",1,1,1,2000,20", b",1,1,1,1.8E+13,1.9E+13", b',"1,1'])
def test_a_cut_or_rounded_row_is_a_skip(rest):
    decoder, events = decode(CSV + b'"RCCL_API","ncclSend"' + rest)
    assert events == EVENTS
    assert [problem[:5] for problem in decoder.problems] == ["t:5: "]


@pytest.mark.parametrize(
    ("path", "rank", "host"),
    [
        ("out/rank_3/node-1/41_rccl_api_trace.csv", 3, "node-1"),
        ("out/rank12/41_rccl_api_trace.csv", 12, None),
        ("out/rank5_rccl_api_trace.csv", 5, None),
        ("frank2/local_rank1/rccl_api_trace.csv", None, None),
    ],
)
def test_rank_and_host_come_from_the_path(path, rank, host):
    found = decode(CSV, path=path)[1][0]
    assert (found.rank, found.host) == (rank, host)


def test_a_trace_without_rccl_calls_says_how_to_get_them():
    assert "--rccl-trace" in decode(CSV.replace(b"RCCL_API", b"HIP_RUNTIME_API"))[0].rejected


def test_the_published_sample(shared):
    events = decode((shared / "samples/rocprofv3/rccl_api_trace.csv").read_bytes())[1]
    names = [event.name for event in events if isinstance(event, Begin)]
    assert (len(names), names.count("ncclAllReduce")) == (21, 5)
    assert sum(e.ts if isinstance(e, End) else -e.ts for e in events[1:]) == 430140109


def test_a_missing_column_is_named():
    assert "column Process_Id" in decode(CSV.replace(b"Process_Id", b"Who"))[0].rejected
