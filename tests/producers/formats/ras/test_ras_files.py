"""Saved answers of RAS, from their bytes to the verdict."""

from pathlib import Path

import pytest

from rankwatch.cli.commands.analyze import judge
from rankwatch.producers.formats.decoder import Decoder
from rankwatch.producers.replay.replay import Replay
from rankwatch.settings import Settings
from rankwatch.streams.offline import Offline
from tests.support.ras import answer, communicator, sample

WORLD = communicator(1, dict.fromkeys(range(8), 2))


@pytest.fixture
def analyze(tmp_path):
    def analyze(*answers):
        (tmp_path / "ras").write_bytes(b"".join(answers))
        [report] = judge(Replay([tmp_path]), Offline(Settings().rules_for))
        return report.status

    return analyze


def twice(*communicators):
    return answer(*communicators), answer(*communicators, second=10)


def verdicts(status):
    return [(i.kind, i.cause, i.culprits) for i in status.incidents]


def text(table, entries, gpus=8):
    return f"""NCCL version 2.25.1 compiled with CUDA 12.8
  Nodes  Processes         GPUs  Processes     GPUs
(total)   per node  per process    (total)  (total)
      2          4            1          {gpus}        {gpus}

Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
{table}

{entries}
""".encode()


def lag(entry, index, rank, others, op="AllReduce"):
    return f"""{entry}
  Communicator ranks have different {op} operation counts
  {others} ranks have launched up to operation 9
  Rank {index} has launched up to operation 8 -- GPU {rank} managed by process 10{rank} on node h

"""


@pytest.mark.parametrize("name", ["rank1-behind.txt", "rank1-behind.json"])
def test_one_answer_with_a_lag_is_no_hang_and_says_why(analyze, name):
    status = analyze(sample(name))
    assert verdicts(status) == [("pause", "unknown", [1])]
    assert "One answer cannot tell" in status.incidents[0].evidence[-1]


@pytest.mark.parametrize("between", [b"", b"OK\n", b"Mon Jan  5 10:00:00 UTC 2026\n"])
@pytest.mark.parametrize("name", ["rank1-behind.txt", "rank1-behind.json"])
def test_two_equal_answers_are_a_hang(analyze, name, between):
    status = analyze(between, sample(name), between, sample(name).replace(b":10:02", b":10:12"))
    assert verdicts(status) == [("hang", "never_entered", [1])]
    assert (status.incidents[0].hosts, status.skipped_lines) == (["127.0.0.1"], 0)


@pytest.mark.parametrize("name", ["rank2-killed.txt", "rank2-killed.json"])
def test_a_killed_rank_is_named_and_not_those_that_report_its_loss(analyze, name):
    assert verdicts(analyze(sample(name))) == [("hang", "unresponsive", [2])]


def test_ranks_that_move_may_differ_for_ever(analyze):
    answers = (answer(communicator(1, {0: 9 + n, 1: n}), second=10 * n) for n in range(1, 30))
    status = analyze(*answers)
    assert (status.state, status.incidents) == ("running", [])


def test_waits_are_followed_across_communicators(analyze):
    tensor = [communicator(2, {0: 9, 1: 9, 2: 9, 3: 9}), communicator(3, {4: 9, 5: 7, 6: 8, 7: 9})]
    data = [communicator(4 + n, {n: 4, n + 4: 3}) for n in range(4)]
    status = analyze(*twice(WORLD, *tensor, *data))
    [hang] = status.incidents
    assert (hang.culprits, hang.hosts, hang.devices) == ([5], ["192.0.2.1"], ["1"])
    assert hang.waiting == [0, 1, 2, 3, 4, 6, 7]
    assert hang.chain[-1].waits_for == [5]


def test_a_stage_that_waits_in_an_uncounted_receive_is_not_blamed(analyze):
    tensor = [communicator(2, {4: 9, 5: 8}), communicator(3, {6: 5, 7: 5})]
    data = [communicator(4 + n, {n: 4, n + 4: 3}) for n in range(4)]
    assert verdicts(analyze(*twice(WORLD, *tensor, *data))) == [("hang", "never_entered", [5])]


def test_a_circle_is_a_deadlock(analyze):
    answers = twice(WORLD, communicator(2, {1: 1, 2: 0}), communicator(3, {1: 0, 2: 1}))
    assert verdicts(analyze(*answers)) == [("deadlock", None, [1, 2])]


def test_another_operation_is_a_mismatch(analyze):
    counts = {0: 5, 1: 6, 2: {"AllReduce": 4, "Broadcast": 1}, 3: 5}
    assert verdicts(analyze(*twice(communicator(1, counts)))) == [("mismatch", "operation", [2])]


@pytest.mark.parametrize(
    ("trouble", "expected"),
    [
        ({"dead": [3]}, [("crash", "killed", [3])]),
        ({"silent": [1, 2, 3]}, [("hang", "unresponsive", [])]),
        ({"silent": [3], "closing": True}, []),
        ({"errors": {0: 6, 2: 1}}, [("crash", "failed", [2])]),
        ({"errors": {0: 6}}, [("crash", "unexplained", [])]),
        ({"errors": {0: 7}}, []),
    ],
)
def test_absent_ranks_and_errors(analyze, trouble, expected):
    job = communicator(1, dict.fromkeys(range(4), 5), **trouble)
    assert verdicts(analyze(*twice(job))) == expected


def test_a_job_that_went_on_without_a_dead_rank_is_well(analyze):
    old = communicator(1, dict.fromkeys(range(3), 5), dead=[2])
    answers = [answer(old, communicator(2, {0: n, 1: n}), second=10 * n) for n in (1, 2, 3)]
    assert analyze(*answers).incidents == []


def test_without_a_communicator_of_the_whole_job_no_rank_number_is_made_up(analyze):
    [hang] = analyze(*twice(communicator(2, {0: 3, 1: 3}), communicator(3, {4: 3, 5: 2}))).incidents
    assert (hang.kind, hang.culprits, hang.hosts) == ("hang", [], ["192.0.2.1"])
    assert "process 105, GPU 1" in hang.summary


def test_a_restart_is_a_new_attempt(analyze):
    again = [answer(communicator(7, {0: n, 1: n}), second=20 + 5 * n) for n in range(1, 30)]
    status = analyze(answer(communicator(1, {0: 90, 1: 90})), *again)
    assert (status.attempt, status.state, status.incidents) == (1, "running", [])


def test_text_with_several_lagging_communicators(analyze):
    table = "0 1 2 4 8 8 RUNNING MISMATCH\n1 1 1 4 4 4 RUNNING MISMATCH"
    world = """Warnings
#0-0 (aa) MISMATCH
  Communicator ranks have different collective operation counts
  6 ranks have launched up to operation 4
  2 ranks have launched up to operation 3
  Rank 5 -- GPU 5 managed by process 105 on node h
  Rank 6 -- GPU 6 managed by process 106 on node h

"""
    saved = text(table, world + lag("#1-0 (bb) MISMATCH", 2, 6, others=3))
    assert verdicts(analyze(saved, saved)) == [("hang", "never_entered", [6])]


def test_text_of_early_releases_lists_the_dead_apart(analyze):
    entries = """DEAD
  1 job process is considered dead (unreachable via the RAS network)
  Process 105 on node 192.0.2.1 managing GPU 1

#0-0 (aa) INCOMPLETE
  Missing communicator data from 1 rank
  The missing rank: 5
"""
    status = analyze(text("0 1 2 3-4 8 8 RUNNING INCOMPLETE", entries))
    assert verdicts(status) == [("crash", "killed", [5])]
    assert status.incidents[0].hosts == ["192.0.2.1"]


def test_an_answer_that_is_cut_short_is_counted_and_the_next_is_read(analyze):
    whole = sample("rank1-behind.json")
    status = analyze(whole[: whole.index(b'"missing_ranks"')].rstrip(b" ,\n") + b"\n", whole)
    assert (status.skipped_lines, status.ranks_seen) == (1, 2)


def test_a_followed_file_gives_a_text_answer_without_waiting_for_the_next():
    assert len(Decoder(Path("ras")).feed(sample("rank1-behind.txt"))) == 2
