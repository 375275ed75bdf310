"""What a rank saves when it is asked to, with stand-ins for torch's recorders."""

import json
import threading
from pathlib import Path
from types import SimpleNamespace

from lab.processes import wait_until
from rankwatch.producers.capture.runtime.dumps import Dumps, answer_path, request_path

DUMP = b"profiling_name"


def ask(tmp_path, procs=("p",), **recorders):
    folder = tmp_path / ".evidence" / "stop"
    folder.mkdir(parents=True)
    request = {"folder": "stop", "procs": procs, "max_bytes": 100}
    Path(request_path(str(tmp_path), "llama", "a")).write_text(json.dumps(request))
    torch = SimpleNamespace(_C=SimpleNamespace(_distributed_c10d=SimpleNamespace(**recorders)))
    Dumps(torch, {"rank": 3, "proc": "p", "job": "llama", "launch": "a"}, str(tmp_path)).look(1)
    return folder


def test_a_recorder_that_blocks_holds_up_neither_the_heartbeat_nor_the_stacks(tmp_path):
    entered, release = threading.Event(), threading.Event()

    def blocks(**_):
        entered.set()
        release.wait()
        return DUMP

    folder = ask(tmp_path, _dump_nccl_trace=blocks)
    assert entered.wait(60)
    assert "Thread MainThread" in (folder / "threads/rank3.txt").read_text()
    release.set()
    wait_until(Path(answer_path(str(folder), 3)).exists)
    assert (folder / "flight-recorder-nccl/rank_3").read_bytes() == DUMP


def test_an_empty_or_huge_dump_is_left_out(tmp_path):
    folder = ask(tmp_path, _dump_fr_trace=lambda **_: b"", _dump_nccl_trace=lambda **_: DUMP * 9)
    wait_until(Path(answer_path(str(folder), 3)).exists)
    assert not list(folder.glob("flight*"))


def test_a_request_to_an_earlier_process_is_ignored(tmp_path):
    folder = ask(tmp_path, procs=["earlier"])
    for thread in threading.enumerate():
        if thread.name == "rankwatch-dump":
            thread.join()
    assert not list(folder.iterdir())
