import gzip
import sqlite3
from contextlib import closing
from tempfile import NamedTemporaryFile

import orjson
import pytest

from rankwatch.limits import MAX_LINE_BYTES
from rankwatch.producers.formats.decoder import Decoder
from tests.support.profiles import MS, begins, lengths, saved_forms
from tests.support.records import decode
from tests.support.tailing import Bench, append
from tests.support.verdicts import analyze, verdicts

GENERIC = "ncclDevKernel_Generic_1(ncclDevKernelArgsStorage<4096ul>, int)"
# Name, correlation id, start, end.
CALLS = [
    ("ncclAllReduce", 1, 100, 110),
    ("ncclGroupStart", 2, 200, 201),
    ("ncclAllGather", 3, 202, 203),
    ("ncclAllGather", 4, 204, 205),
    ("ncclGroupEnd", 5, 206, 220),
    ("ncclSend", 7, 300, 310),
]
LAUNCHES = [("hipExtLaunchKernel", 6, 210, 215), ("hipGraphLaunch", 8, 400, 410)]
KERNELS = [
    (GENERIC, 8, 600, 650),
    (GENERIC, 1, 120, 180),
    ("__amd_rocclr_copyBuffer", 9, 181, 190),
    (GENERIC, 6, 230, 280),
    (GENERIC, 7, 320, 330),
    (GENERIC, 8, 500, 550),
]
JOINED = [
    ("coll", "all_reduce", 0),
    ("coll", "all_gather", 1),
    ("opaque", "send_recv", None),
    ("coll", "collective", 2),
    ("coll", "collective", 3),
]


def api_csv(domain, rows):
    head = "Domain,Function,Process_Id,Thread_Id,Correlation_Id,Start_Timestamp,End_Timestamp\n"
    return head + "".join(f"{domain},{n},41,42,{c},{start},{end}\n" for n, c, start, end in rows)


def kernel_csv(rows, streams=1):
    head = "Kind,Agent_Id,Stream_Id,Kernel_Name,Correlation_Id,Start_Timestamp,End_Timestamp\n"
    return head + "".join(
        f'KERNEL_DISPATCH,"Agent 4",{c % streams},"{name}",{c},{start},{end}\n'
        for name, c, start, end in rows
    )


def save_csv(folder):
    (folder / "41_rccl_api_trace.csv").write_text(api_csv("RCCL_API", CALLS))
    (folder / "41_hip_api_trace.csv").write_text(api_csv("HIP_RUNTIME_API_EXT", LAUNCHES))
    (folder / "41_kernel_trace.csv").write_text(kernel_csv(KERNELS))
    return folder / "41_rccl_api_trace.csv"


def results():
    names = sorted({row[0] for row in CALLS + LAUNCHES + KERNELS})

    def records(rows):
        return [
            {
                "kind": 0,
                "operation": names.index(name),
                "dispatch_info": {"kernel_id": names.index(name)},
                "thread_id": 42,
                "correlation_id": {"internal": correlation},
                "start_timestamp": start,
                "end_timestamp": end,
            }
            for name, correlation, start, end in rows
        ]

    kinds = {"rccl_api": CALLS, "hip_api": LAUNCHES, "kernel_dispatch": KERNELS}
    symbols = [{"kernel_id": n, "formatted_kernel_name": name} for n, name in enumerate(names)]
    process = {
        "metadata": {"pid": 41, "node": {"hostname": "node-1"}},
        "strings": {"buffer_records": [{"operations": names}]},
        "kernel_symbols": symbols,
        "buffer_records": {kind: records(rows) for kind, rows in kinds.items()},
    }
    return {"rocprofiler-sdk-tool": [process]}


def database(*changes):
    with NamedTemporaryFile() as file, closing(sqlite3.connect(file.name)) as db:
        db.executescript("""
            CREATE TABLE rocpd_info_process AS SELECT 'g' guid, '{"RANK": "3"}' environment;
            CREATE VIEW processes AS SELECT 'g' guid, 41 pid, 'node-1' hostname;
            CREATE TABLE rocpd_rows (category, name, stack_id, start, "end");
            CREATE VIEW regions AS SELECT 'g' guid, 42 tid, * FROM rocpd_rows WHERE category != '';
            CREATE VIEW kernels AS SELECT 'g' guid, 42 tid, 4 agent_abs_index, 1 stream_id, *
                FROM rocpd_rows WHERE category = '';
        """)
        for kind, rows in {"RCCL_API": CALLS, "HIP_RUNTIME_API": LAUNCHES, "": KERNELS}.items():
            db.executemany("INSERT INTO rocpd_rows VALUES (?,?,?,?,?)", [(kind, *r) for r in rows])
        db.commit()
        for change in changes:
            db.executescript(change)
        return file.read()


def kernels_in(events):
    return [(begin.cat, begin.name, begin.seq) for begin in begins(events, "coll", "opaque")]


def test_the_csv_files_of_a_process_are_joined_and_counted_once(tmp_path):
    path = save_csv(tmp_path)
    assert kernels_in(decode(path.read_bytes(), path=path)[1]) == JOINED
    assert analyze(tmp_path)["spans"] == len(CALLS) + len(JOINED)


def test_a_companion_may_be_saved_in_any_form_and_reports_its_own_bad_rows(tmp_path):
    path = save_csv(tmp_path)
    (tmp_path / "41_kernel_trace.csv").unlink()
    text = (kernel_csv(KERNELS) + "KERNEL_DISPATCH,1").replace(",", ";").replace("\n", "\r\n")
    (tmp_path / "41_kernel_trace.csv.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    decoder, events = decode(path.read_bytes(), path=path)
    assert kernels_in(events) == JOINED
    assert [p.split(": ")[0] for p in decoder.problems] == [f"{tmp_path}/41_kernel_trace.csv.gz:8"]


def test_a_gzipped_companion_has_the_same_longest_line(tmp_path):
    path = save_csv(tmp_path)
    text = kernel_csv(KERNELS) + "x" * (MAX_LINE_BYTES + 1) + "\n"
    (tmp_path / "41_kernel_trace.csv").write_bytes(gzip.compress(text.encode()))
    (problem,) = decode(path.read_bytes(), path=path)[0].problems
    assert problem.endswith(":8: the line is too long")


FORMS = saved_forms(results()) | {"rocpd": database()}


@pytest.mark.parametrize("form", FORMS)
def test_json_and_rocpd_give_what_the_csv_files_give(tmp_path, form):
    folder = tmp_path / "rank3" / "node-1"
    folder.mkdir(parents=True)
    path = save_csv(folder)
    decoder, events = decode(FORMS[form], 100, "results" if form == "rocpd" else "rank3/results")
    assert (events, decoder.skipped) == (decode(path.read_bytes(), path=path)[1], 0)


ENDLESS = """
    DROP VIEW processes;
    CREATE VIEW processes AS WITH RECURSIVE n(pid) AS (SELECT 1 UNION ALL SELECT pid FROM n)
        SELECT 'g' guid, pid, 'h' hostname FROM n
"""


@pytest.mark.parametrize(
    "data", [database()[:5000], database("DROP VIEW kernels"), database(ENDLESS)], ids=range(3)
)
def test_a_damaged_database_is_refused(data):
    assert "rocpd database is cut short, damaged" in decode(data)[0].rejected


def test_kernels_on_several_streams_are_not_paired():
    events = decode(kernel_csv(KERNELS, streams=2).encode())[1]
    assert {begin.cat for begin in begins(events)} == {"opaque"}


@pytest.mark.parametrize("slow", [None, 2])
def test_the_rank_with_the_shortest_kernels_is_the_straggler(tmp_path, slow):
    for rank in range(4):
        boot = (1000 + 77 * rank) * 1000 * MS
        wait = 5 * MS if slow in (None, rank) else 60 * MS
        ends = [boot + n * 200 * MS for n in range(200)]
        rows = [(GENERIC, n, end - wait, end) for n, end in enumerate(ends)]
        (tmp_path / f"rank{rank}_kernel_trace.csv").write_text(kernel_csv(rows))
    assert verdicts(tmp_path) == ([] if slow is None else [("straggler", [2])])


def test_the_tailer_waits_until_all_files_of_a_process_are_written(tmp_path):
    (tmp_path / "41_kernel_trace.csv").write_text(kernel_csv(KERNELS))
    bench = Bench([tmp_path])
    for _ in range(5):
        append(tmp_path / "41_hip_api_trace.csv", api_csv("HIP_RUNTIME_API", LAUNCHES).encode())
        bench.poll()
    (tmp_path / "41_rccl_api_trace.csv").write_text(api_csv("RCCL_API", CALLS))
    for _ in range(5):
        bench.poll()
    assert kernels_in(bench.events[None]) == JOINED


def test_a_whole_file_is_parsed_once(tmp_path, monkeypatch):
    (tmp_path / "results.json").write_bytes(orjson.dumps(results()))
    finished, finish = [], Decoder.finish
    monkeypatch.setattr(Decoder, "finish", lambda self: finished.append(self) or finish(self))
    assert (analyze(tmp_path)["spans"], len(finished)) == (11, 1)


def test_the_published_training_run(shared):
    events = decode((shared / "samples/rocprofv3/training_excerpt_results.json").read_bytes())[1]
    took = lengths(events, "coll")
    assert (len(took), sum(took), max(took)) == (36, 2211880233, 733003332)


def test_every_published_kernel_layout_is_read(shared):
    paths = sorted((shared / "samples/rocprofv3").glob("kernel_trace.*.csv"))
    totals = []
    for path in paths:
        head, *rows = path.read_text().splitlines()
        column = head.split(",").index('"Kernel_Name"')
        cells = (row.split(",", column) for row in rows)
        renamed = [",".join([*row[:-1], '"ncclDevKernel ' + row[-1][1:]]) for row in cells]
        events = decode("\n".join([head, *renamed]).encode())[1]
        totals.append(sum(lengths(events, "coll") + lengths(events, "opaque")))
    assert totals == [66760, 795453, 93334, 95360, 96160]
