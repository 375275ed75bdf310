import os
import signal

import orjson
import pytest

from lab.processes import wait_until


def rank_pids(folder):
    """The process of each of the four ranks, once all have begun their traces."""
    heads = [path.read_bytes().partition(b"\n") for path in folder.glob("*/rank*.jsonl")]
    pids = [orjson.loads(line)["pid"] for line, newline, _ in heads if newline]
    return pids if len(pids) == 4 else None


def assert_nothing_left(folder, pids):
    assert list(folder.iterdir()) == []
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_the_demo_names_a_straggler_and_then_a_hang(spawn, tmp_path):
    # Settings that would stop any other command show that the demo reads none.
    env = {"TMPDIR": tmp_path, "RANKWATCH_REDIS": "no URL", "RANKWATCH_SLACK_WEBHOOK": "no URL"}
    demo = spawn("demo", env=env)
    pids = wait_until(lambda: rank_pids(tmp_path), what="the ranks")
    assert (demo.wait(120), demo.err) == (0, "")
    expected = [
        "WARNING straggler in job demo: Rank 2 on node-1",
        "RESOLVED straggler",
        "WARNING hang in job demo: Rank 1 on node-0",
        "Job demo: hung",
    ]
    places = [demo.out.index(words) for words in expected]
    assert places == sorted(places)
    assert_nothing_left(tmp_path, pids)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_demo_leaves_nothing_behind(spawn, tmp_path, number):
    demo = spawn("demo", env={"TMPDIR": tmp_path})
    pids = wait_until(lambda: rank_pids(tmp_path), what="the ranks")
    demo.send_signal(number)
    assert (demo.wait(60), demo.err) == (128 + number, "")
    assert_nothing_left(tmp_path, pids)
